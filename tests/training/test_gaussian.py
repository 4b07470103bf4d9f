"""Training under Gaussian noise, and how such a run is configured, validated and closed."""

import pytest
import torch
import toys
from torch import nn

import fnrobust
from fnrobust import attacks, config, data, optim, random, runs, training
from fnrobust.config.sections.schema import to_values
from fnrobust.training import Batch

pytestmark = pytest.mark.usefixtures("closing")


def images_seen(objective):
    """What the model is given in one step on white images, pass by pass."""
    seen, weight = [], torch.arange(192 * 3).sin().view(192, 3) / 10

    def forward(x, *, train=True):
        seen.append(x.detach())
        return x.flatten(1) @ weight

    batch = Batch(torch.ones(50, 3, 8, 8), torch.zeros(50, dtype=torch.int64))
    prepared = objective.prepare(forward, batch, random.split(random.key(0), 50))
    objective.loss(forward, prepared, random.split(random.key(1), 50))
    return seen, prepared


def test_the_model_sees_noise_that_is_not_clipped():
    (seen,), _ = images_seen(training.gaussian(training.standard(), sigma=0.5))
    assert seen.mean() == pytest.approx(1, abs=0.02)
    assert seen.std(0).mean() == pytest.approx(0.5, abs=0.02)


def test_an_attack_sees_the_noise_that_is_trained_on():
    attack = attacks.pgd(attacks.l2(0.3), steps=1, step_size=0.3, start="none")
    seen, prepared = images_seen(training.gaussian(training.adversarial(attack), sigma=0.5))
    torch.testing.assert_close(seen[-1] - prepared.x_adv, seen[0] - 1)
    assert 0 < (prepared.x_adv - 1).flatten(1).norm(dim=1).max() <= 0.3 + 1e-5


def test_the_objective_brings_defaults_that_override_a_recipe_but_not_the_user():
    def chosen(recipe, given):
        values = to_values(config.load(recipe, given))
        return [values[key] for key in ("attack.name", "threat.norm", "validation.attack")]

    noisy = {"objective.name": "gaussian"}
    assert chosen(None, noisy) == chosen("cifar10-quick", noisy) == ["none", "l2", "smoothing"]
    assert chosen("cifar10-smoothing", {"attack.name": "pgd"}) == ["pgd", "l2", "smoothing"]
    assert chosen("cifar10-smoothing", {"objective.name": "trades"}) == ["apgd", "l2", "anneal"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"objective__sigma": 0}, "objective.sigma must be above 0"),
        ({"objective__sigma": 0.01, "threat__eps": 1}, "could prove nothing"),
        ({"threat__norm": "linf"}, "Set objective.sigma"),
        ({"threat__others": "l1:1"}, "one threat model"),
    ],
)
def test_noise_that_could_prove_nothing_is_refused_before_training(train, given, message):
    result = train(objective__name="gaussian", **given)
    assert result.status == 2 and message in " ".join(result.err.split())
    assert "Epoch" not in result.out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_run_records_its_noise_and_closes_with_proofs(toy, tmp_path, capsys, device):
    settings = {"objective.name": "gaussian", "objective.sigma": 0.3, "execution.device": device}
    settings |= {"validation.closing_images": 8, "optimizer.lr": 0.02}
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    run = fnrobust.train(data=toy, model=model, out=tmp_path, epochs=2, batch_size=16, set=settings)
    info = runs.load_checkpoint(tmp_path / "best.safetensors").info
    assert info["objective"] == {"name": "gaussian", "sigma": 0.3}
    assert info["threat"] == {"norm": "l2", "eps": 0.3}
    assert run.best["score"] == max(run.best[f"{k}val_proved_accuracy"] for k in ("", "ema_"))
    assert run.closing["n"] == 8 and run.closing["proved_accuracy"] > 0.5
    assert "Smoothed with sigma 0.3, on 8 held-out images" in capsys.readouterr().out


def test_the_figures_are_those_of_a_linear_models_closed_form(tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    module[1].weight.data = torch.stack([torch.zeros(64), torch.full((64,), 1 / 8)])
    module[1].bias.data = torch.tensor([0.0, -4.0])
    distances = torch.tensor([-1.0, 0.12, 1.0, 1.0]).repeat(10)  # Wrong, right, and two robust.
    y = torch.arange(40) // 20
    x = (0.5 + (2 * y - 1) * distances / 8).view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
    source = data.open_source((x, y))
    experiment = runs.Experiment(
        module=module,
        method=training.Method(training.standard(), optim.sgd(0.0)),
        loader=data.Loader(source, 40, data.Preprocess(size=8, crop_fraction=1.0, channels=1)),
        epochs=1,
        validation=runs.Validation(source, sigma=0.1, threats=[attacks.l2(0.2)], closing_images=40),
    )
    run = runs.fit(experiment, tmp_path, progress=False)
    assert (run.closing["accuracy"], run.closing["proved_accuracy"]) == (0.75, 0.5)
    (row,) = toys.rows(tmp_path)
    assert row["val_accuracy"] == 0.75 and 0.5 <= row["val_proved_accuracy"] <= 0.6
    assert row["val_robust_accuracy"] is None
