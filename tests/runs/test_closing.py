"""The figures of a run hold: each epoch's attack, and the one with which the run ends."""

import json
import os
import re
import signal
from dataclasses import replace

import pytest
import torch
import toys
from torch import nn

import fnrobust
from fnrobust import attacks, data, evaluation, optim, runs, training
from fnrobust.runs.validation import budget

pytestmark = pytest.mark.usefixtures("closing")

EPS = 0.02


def linear(seed):
    """A classifier of toy images by their brightest channel, which noise makes less robust."""
    layer = nn.Linear(192, 3, bias=False)
    noise = torch.randn(3, 192, generator=torch.Generator().manual_seed(seed))
    layer.weight.data = torch.eye(3).repeat_interleave(64, 1) + seed * noise / 4
    return nn.Sequential(nn.Flatten(), layer)


def held_out(count):
    images, labels = toys.images(count, seed=5)
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels)


def truth(module, x, y, eps=EPS):
    """Which images no point of the Linf ball fools a linear model on."""
    weight, flat = module[1].weight.detach(), x.flatten(1)[:, None]
    slopes = weight[None] - weight[y][:, None]
    return ((flat + eps * slopes.sign()).clamp(0, 1) * slopes).sum(-1).amax(1) <= 0


def idle(score, x, key):
    """An attack that moves, but finds nothing."""
    return x * 0.9999


def scripted(modules, x, y, **validation):
    """A run whose live weights are those of each module in turn, one for each epoch."""

    def before_epoch(state, epoch):
        return state._replace(params={"1.weight": modules[epoch][1].weight.detach().clone()})

    source = data.open_source((x, y))
    return runs.Experiment(
        module=modules[0],
        method=training.Method(training.standard(), optim.sgd(0.0)),
        loader=data.Loader(source, len(x), data.Preprocess(size=8, crop_fraction=1.0)),
        epochs=len(modules),
        validation=runs.Validation(source, **validation),
        before_epoch=before_epoch,
    )


def shifted():
    """As accurate as `linear(0)`, since its extra weights cancel on these images, but fragile."""
    module = linear(0)
    module[1].weight.data[:, :2] += torch.tensor([[100.0, -100.0], [0, 0], [-100, 100]])
    return module


def twins(count):
    x, y = held_out(count)
    x[:, 0, 0, 1] = x[:, 0, 0, 0]
    return x, y


@pytest.mark.parametrize(("robust_epoch", "favoured"), [(1, 2), (2, 1)])
def test_the_closing_attack_chooses_the_best_and_its_figure_is_the_true_one(
    tmp_path, capsys, robust_epoch, favoured
):
    (x, y), sturdy, fragile = twins(40), linear(0), shifted()
    modules = [sturdy, fragile] if robust_epoch == 1 else [fragile, sturdy]
    sturdy[1].weight.data[0] *= 0.85  # So it looks worse to an attack that finds nothing.
    experiment = scripted(modules, x, y, attack=idle, threats=[attacks.linf(EPS)])
    run = runs.fit(experiment, tmp_path)
    assert run.history[favoured - 1]["score"] > run.history[robust_epoch - 1]["score"]
    expected = int(truth(sturdy, x, y).sum())
    assert expected > int(truth(fragile, x, y).sum()) + 5
    assert run.best["epoch"] == run.closing["epoch"] == robust_epoch
    assert (run.closing["n"], run.closing["robust_accuracy"]) == (40, expected / 40)
    assert torch.equal(run.module()[1].weight, sturdy[1].weight)
    stored = runs.load_checkpoint(tmp_path / "best.safetensors").info["closing"]
    assert stored == toys.rows(tmp_path)[-1]["closing"] == run.closing
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith(f"Best: epoch {robust_epoch}, live weights. Under the fast suite")
    assert f"{expected / 40:.1%} robust" in last_line


def test_the_averaged_weights_can_win_where_the_epochs_favour_the_live_ones(tmp_path):
    (x, y), sturdy = twins(24), linear(0)
    experiment = scripted([shifted()], x, y, attack=idle, threats=[attacks.linf(EPS)])
    method = experiment.method._replace(ema=optim.ema(0.999999))
    run = runs.fit(replace(experiment, module=sturdy, method=method), tmp_path, progress=False)
    assert run.history[0]["best_weights"] == "live"
    assert run.best["best_weights"] == run.closing["weights"] == "ema"
    torch.testing.assert_close(run.module()[1].weight, sturdy[1].weight, atol=1e-3, rtol=0)


def test_another_criterion_keeps_its_choice_and_gets_a_true_figure(tmp_path):
    (x, y), sturdy, fragile = twins(24), linear(0), shifted()
    sturdy[1].weight.data[0] *= 0.5
    attack = attacks.fgsm(attacks.linf(EPS))
    experiment = scripted([fragile, sturdy], x, y, attack=attack, select="accuracy")
    run = runs.fit(experiment, tmp_path, progress=False)
    assert run.best["epoch"] == 1 and len(run.closing["candidates"]) == 1
    assert run.closing["robust_accuracy"] == int(truth(fragile, x, y).sum()) / 24


def test_clean_and_robust_accuracy_can_select_together(tmp_path):
    x, y = held_out(24)
    options = {"select": "accuracy+robust_accuracy", "closing_images": 0}
    experiment = scripted([linear(1)], x, y, attack=attacks.fgsm(attacks.linf(EPS)), **options)
    (row,) = runs.fit(experiment, tmp_path, progress=False).history
    assert row["score"] == row["val_accuracy"] + row["val_robust_accuracy"]
    assert "closing" not in row


def test_each_epochs_attack_reaches_the_closed_form_by_aiming_at_targets(tmp_path):
    """The cross-entropy mixes the wrong classes, and so misses the best move toward either."""
    (x, y), module, found = held_out(300), linear(4), {}
    for name, changes in {"default": {}, "pgd": {"validation.attack": "pgd"}}.items():
        settings = {"optimizer.lr": 0, "validation.closing_images": 0, "ema.decay": None, **changes}
        given = {"data": {"train": (x, y), "val": (x, y)}, "model": module, "eps": EPS}
        run = fnrobust.train(**given, epochs=1, set=settings, out=tmp_path / name, quiet=True)
        found[name] = run.history[0]["val_robust_accuracy"]
    assert found["default"] == int(truth(module, x, y).sum()) / 300 < found["pgd"]


def test_without_validation_the_averaged_weights_are_preferred(train):
    run = train(validation__every=0, train__epochs=1).path
    for name in ("best", "last"):
        assert runs.load_checkpoint(run / f"{name}.safetensors").uses_ema()
    assert "closing" not in toys.rows(run)[-1]


@pytest.mark.slow
def test_an_interrupted_closing_attack_resumes_and_a_longer_run_closes_again(
    train, cli, monkeypatch
):
    settings = {"validation__closing_images": 4, "ema__decay": "none", "train__epochs": 1}
    whole, evaluate = train(out="whole", **settings), evaluation.evaluate

    def interrupted(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGINT)
        return evaluate(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "evaluate", interrupted)
        stopped = train(**settings)
    assert stopped.status == 130 and toys.rows(stopped.path) == []
    resumed = cli("train", "--resume", "--out", stopped.path)
    toys.assert_same_run(whole.path, stopped.path)
    verdict = re.search("Best: .* on 4 held-out images.*", whole.out)[0]
    assert verdict in resumed.out
    assert verdict in cli("train", "--resume", "--out", stopped.path).out
    assert cli("train", "--resume", "--epochs", 2, "--out", stopped.path).status == 0
    best = runs.load_checkpoint(stopped.path / "best.safetensors").info
    assert best["epoch"] == best["closing"]["epoch"]
    assert best["closing"] == toys.rows(stopped.path)[1]["closing"]


def test_a_sweeps_table_has_the_closing_figures(toy, tmp_path):
    settings = {"validation.closing_images": 3, "ema.decay": None}
    given = {"data": toy, "epochs": 1, "batch_size": 16, "set": settings, "quiet": True}
    done = fnrobust.sweep(grid={"seed": [0, 1]}, out=tmp_path, **given)
    (row,) = json.loads((tmp_path / "summary.json").read_text())["rows"]
    assert row["accuracy"]["values"] == [run.closing["accuracy"] for run in done.values()]
    assert "closing attack" in done.table


@pytest.mark.slow
def test_the_attack_keeps_to_its_share_of_a_long_run(tmp_path, monkeypatch):
    """A run counts as long here since the seconds that any run may spend are set to none."""
    monkeypatch.setattr(budget, "_SECONDS", 0)
    monkeypatch.setattr(budget, "_MOST_SECONDS", 0)
    evaluate, results = evaluation.evaluate, []

    def recorded(*args, **kwargs):
        results.append(evaluate(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(evaluation, "evaluate", recorded)
    x, y = held_out(2000)
    experiment = scripted([linear(1)], x, y, attack=attacks.fgsm(attacks.linf(EPS)))
    loader = data.Loader(experiment.loader.source, 2000, experiment.loader.preprocess, repeats=150)
    run = runs.fit(replace(experiment, loader=loader), tmp_path, progress=False)
    share = sum(map(budget.passes_of, results)) / (2000 * 150 * 2.5)
    assert 0.03 < share <= 0.11
    n = run.closing["n"]
    assert 100 < n < 2000 and sum(result.n for result in results) == n
    assert run.closing["robust_accuracy"] == int(truth(linear(1), x[:n], y[:n]).sum()) / n


def test_a_failure_of_the_closing_attack_leaves_the_run_complete(train, monkeypatch, caplog):
    monkeypatch.setattr(evaluation, "evaluate", lambda *args, **options: 1 / 0)
    result = train(validation__closing_images=4, train__epochs=1)
    assert result.status == 0 and len(toys.rows(result.path)) == 1
    assert "division by zero" in caplog.text + result.err
    assert "under its epoch's short attack" in result.out


def test_a_run_too_short_for_its_model_says_that_it_has_no_figure(train, monkeypatch, caplog):
    monkeypatch.setitem(budget._MACS_PER_SECOND, "cpu", 1.0)
    result = train(validation__closing_images="none", threat__eps=0.001)
    assert result.status == 0 and "closing" not in toys.rows(result.path)[-1]
    assert "longer than training did" in caplog.text + result.err


@pytest.mark.slow
def test_two_processes_close_as_one_does(toy, tmp_path):
    settings = {"validation__closing_images": 4, "model__options__batch_norm": "false"}
    settings |= {"train__epochs": 1, "ema__decay": "none"}
    for devices in (1, 2):
        flags = toys.flags(toy, tmp_path / str(devices), threat__others="l2:0.2", **settings)
        toys.run(*toys.FNROBUST, "train", *flags, "--devices", devices)
    one, two = (toys.rows(tmp_path / name)[-1]["closing"] for name in "12")
    assert one | {"seconds": 0} == two | {"seconds": 0}


class Rippled(nn.Module):
    """Its gradient is mostly noise, while its values are nearly those of a linear model."""

    def __init__(self):
        super().__init__()
        self.inner = linear(0)

    def forward(self, x):
        return self.inner(x + 0.002 * torch.sin(3000 * x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        {"model": Rippled(), "eps": 0.08, "set": {"optimizer.lr": 0}},
        {"norm": "l0", "eps": 3},
        {"norm": "patch", "eps": 2},
    ],
    ids=["masked", "l0", "patch"],
)
def test_the_closing_figure_agrees_with_the_standard_suite(toy, tmp_path, given):
    x, y = held_out(30)
    splits = {"train": held_out(200), "val": (x, y)}
    given = {**given, "set": {"ema.decay": None, **given.get("set", {})}}
    run = fnrobust.train(data=splits, epochs=1, batch_size=16, out=tmp_path, quiet=True, **given)
    report = fnrobust.evaluate(run, (x, y), suite="standard", quiet=True)
    assert run.closing["n"] == 30 and run.closing["accuracy"] == report.clean_correct / 30
    assert 0 < report.robust_correct < report.clean_correct
    assert abs(run.closing["robust_accuracy"] * 30 - report.robust_correct) <= 1
