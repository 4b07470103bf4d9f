"""Training for proofs: its step against plain PyTorch, and whole runs."""

import copy
import json
import math
from functools import cache

import pytest
import tiny
import torch
import torch.nn.functional as F
import toys
from torch import nn

import fnrobust
from fnrobust import InputError, attacks, bounds, config, models, optim, random, training, tree

SETTINGS = {"eps": 0.05, "alpha": 0.3, "penalty": 0.5}
IBP = {"objective__name": "ibp", "threat__eps": "4/255"}
SMALL = {"model__name": "cnn7", "model__options": "{convs=[[4,4,2]],hidden=8}"}


def network():
    with random.forked(random.key(0)):
        layers = [nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
        layers += [nn.Linear(64, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 5)]
    nn.init.constant_(layers[1].bias, 0.7)  # So that the ReLUs are out of balance.
    nn.init.constant_(layers[5].weight, -0.5)
    return nn.Sequential(*layers).double()


def batch(seed=0):
    x, y, *_ = tiny.batch(seed)
    return training.Batch(x.double(), y)


@cache
def graph(device="cpu"):
    return bounds.trace(network(), batch().x.to(device))


def darken(score, x, key):
    return 0.95 * x


def method(attack=darken, device="cpu"):
    traced = graph(device)

    def at(eps, alpha, penalty):
        terms = {"alpha": alpha, "l1": 1e-3, "warmup_penalty": penalty}
        objective = training.ibp(traced, attacks.linf(eps), attack, **terms)
        return training.Method(objective, optim.sgd(0.1))

    return at


def loss_by_torch(module, x, y, z, eps, alpha, penalty):
    """With each interval as its two ends, and the formulas as the papers have them."""
    low, high = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)
    first_width, penalties = (high - low).mean(), 0
    for layer in module[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            apply = F.linear if isinstance(layer, nn.Linear) else lambda *a: F.conv2d(*a, 2, 1)
            above, below = layer.weight.clamp(min=0), layer.weight.clamp(max=0)
            low, high = (
                apply(a, above, layer.bias) + apply(b, below, None)
                for a, b in ((low, high), (high, low))
            )
        elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm1d):
            shape = (-1, *[1] * (z.ndim - 2))
            variance, mean = torch.var_mean(z, [0, *range(2, z.ndim)], correction=0)
            if not layer.training:
                variance, mean = layer.running_var, layer.running_mean
            scale = (layer.weight / (variance + layer.eps).sqrt()).view(shape)
            ends = [(t - mean.view(shape)) * scale + layer.bias.view(shape) for t in (low, high)]
            low, high = torch.minimum(*ends), torch.maximum(*ends)
        else:
            if isinstance(layer, nn.ReLU):
                centre, on, off = (low + high) / 2, low > 0, high < 0
                spread = (centre - centre.mean()) ** 2
                sums = [(t[on].sum(), t[off].sum()) for t in (centre.abs(), spread)]
                ratios = [min(a, b) / max(a, b) if a + b > 0 else 1 for a, b in sums]
                ratios.append(first_width / (high - low).mean())
                penalties = penalties + sum(max(0.5 - ratio, 0) for ratio in ratios) / (0.5 * 2)
            low, high = layer(low), layer(high)
        z = layer(z)
    head = module[-1]
    rows, offsets = head.weight - head.weight[y, None], head.bias - head.bias[y, None]
    worst = torch.maximum(rows * low[:, None], rows * high[:, None]).sum(-1) + offsets
    l1 = sum(module[i].weight.abs().sum() for i in (0, 4, 7))
    mixed = alpha * F.cross_entropy(worst, y) + (1 - alpha) * F.cross_entropy(head(z), y)
    assert penalties > 0
    return mixed + 1e-3 * l1 + penalty * penalties


@pytest.mark.parametrize(("attack", "frozen"), [(darken, False), (None, False), (darken, True)])
def test_two_steps_are_those_of_plain_pytorch(attack, frozen):
    module = network()
    module[1].requires_grad_(not frozen)
    trainer, state = tiny.start(method(attack), copy.deepcopy(module), SETTINGS)
    module[1].train(not frozen)
    sgd = torch.optim.SGD(module.parameters(), 0.1)
    for seed in range(2):
        state, metrics = trainer.step(state, batch(seed))
        x, y, *_ = batch(seed)
        z, alpha = (0.95 * x, 0.3) if attack else (x, 1)
        loss = loss_by_torch(module, x, y, z, **{**SETTINGS, "alpha": alpha})
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        torch.testing.assert_close(metrics["loss"], loss.detach())
    torch.testing.assert_close({**state.params, **state.buffers}, dict(module.state_dict()))


@pytest.mark.parametrize(
    ("device", "how"),
    [
        ("cpu", {"channels_last": True}),
        pytest.param("cpu", {"compile": True, "backend": "aot_eager"}, marks=pytest.mark.slow),
        pytest.param("cuda", {"cuda_graph": True}, marks=pytest.mark.cuda),
    ],
)
def test_a_quicker_step_is_the_plain_one(device, how):
    plain, expected = tiny.start(method(), network(), SETTINGS)
    options = {"donate": True}
    quick, state = tiny.start(method(device=device), network(), SETTINGS, device, options, **how)
    for seed in range(3):
        eps = 0.02 * (seed + 1)
        expected, _ = plain.step(expected.with_settings(eps=eps), batch(seed))
        on_device = tree.map(lambda t: t.to(device), batch(seed))
        state, _ = quick.step(state.with_settings(eps=eps), on_device)
    tiny.assert_close((state.params, state.buffers), (expected.params, expected.buffers), 1e-8)


def test_a_step_refuses_what_would_lose_the_gradient_of_the_statistics():
    blocks = nn.Sequential(network()[:4], network()[4:])
    objective = training.ibp(bounds.trace(blocks, batch().x), attacks.linf(0.1))
    trainer, state = tiny.start(training.Method(objective, optim.sgd(0.1)), blocks, recompute=True)
    with pytest.raises(InputError, match="activation checkpointing"):
        trainer.step(state, batch())


def test_the_ramp_is_a_quartic_that_joins_a_line():
    shares = [training.ibp_ramp(u) for u in (0, 1 / 8, 1 / 4, 1 / 2, 1, 3)]
    assert shares == pytest.approx([1e-3, 1 / 208, 1 / 13, 5 / 13, 1, 1])


def built(toy, **settings):
    given = {"data__source": str(toy), "train__batch_size": 16, **IBP, **settings}
    return config.build(config.load(None, {k.replace("__", "."): v for k, v in given.items()}))


def test_the_attack_and_the_intervals_have_their_own_radii_and_the_report_has_neither(toy):
    ratios = {"objective__eps_ratio": 2, "objective__attack_ratio": 3, "objective__ramp": 0.5}
    experiment = built(toy, **ratios, objective__warmup_penalty=0.5, objective__l1=1e-3)
    assert experiment.info["threat"]["eps"] == "4/255"
    x = tiny.batch().x
    given = training.Batch(x, torch.arange(8) % 3)
    traced = bounds.trace(experiment.module, x)
    for step, share in [(11, 5 / 13), (47, 1)]:  # Of 48.
        eps = 2 * share * 4 / 255
        terms = {"alpha": 0.5, "l1": 1e-3, "warmup_penalty": 0.5 * (1 - share)}
        attack = attacks.fgsm(attacks.linf(3 * eps))
        wanted = training.Method(
            training.ibp(traced, attacks.linf(eps), attack, **terms), optim.sgd(0)
        )
        settings = {k: v(step) if callable(v) else v for k, v in experiment.settings.items()}
        results = []
        for each, values in [(experiment.method, settings), (wanted, {})]:
            trainer, state = tiny.start(each, experiment.module, values)
            new, metrics = trainer.step(state, given)
            results.append((metrics["loss"], new.buffers))
        tiny.assert_close(*results, 1e-6)


def test_only_new_weights_are_initialised_and_none_decay_by_default(toy, trained):
    experiment = built(toy)
    assert "weight_decay" not in experiment.settings
    weight = experiment.module.hidden.weight
    assert weight.std().item() == pytest.approx(math.sqrt(2 * math.pi) / 128, rel=0.03)
    given = trained / "last.safetensors"
    after, before = (
        built(toy, model__weights=str(given), objective__name=name).module.state_dict()
        for name in ("ibp", "adversarial")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_users_module_keeps_its_weights(toy, tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.SiLU(), nn.Linear(4, 3))
    before = copy.deepcopy(module.state_dict())
    settings = {"objective.name": "ibp", "optimizer.lr": 0, "validation.every": 0}
    run = fnrobust.train(model=module, data=toy, norm="l2", epochs=1, set=settings, out=tmp_path)
    for kept in (module, run.module("last", ema=False)):
        torch.testing.assert_close(kept.state_dict(), before)


def test_a_run_learns_to_prove_resumes_and_reports_what_certify_proves(train, toy, monkeypatch):
    settings = {**IBP, "perturbation__name": "arwp", "optimizer__lr": 0.02, "train__epochs": 4}
    settings["data__val"] = toy / "test.npz"
    whole = train(**settings)
    with toys.interrupted_at(monkeypatch, 5):
        train(**settings, out="parted")
    toys.assert_same_run(whole.path, train("--resume", **settings, out="parted").path)
    rows = toys.rows(whole.path)
    best = max(row[f"{kind}_proved_accuracy"] for row in rows for kind in ("val", "ema_val"))
    assert best == max(row["score"] for row in rows) > 0.5
    assert f"{best:.1%} proved" in whole.out.partition("Best:")[2]
    assert fnrobust.certify(whole.path, method="ibp", quiet=True).proved == round(best * 24)


@pytest.mark.slow
def test_the_closing_line_has_both_bounds_with_no_attack_and_any_optimiser(train, closing):
    settings = {"attack__name": "none", "optimizer__name": "torch/Adagrad", "train__epochs": 1}
    result = train(**IBP, **SMALL, **settings, validation__closing_images=2)
    (row,) = toys.rows(result.path)
    proved = row["score"]
    assert "robust (95%" in result.out and f"images, {proved:.1%} are proved" in result.out
    assert "train_accuracy" in row and "train_robust_accuracy" not in row


@pytest.mark.slow
def test_a_sweep_stacks_its_members_and_shows_what_they_prove(train, cli, toy, tmp_path):
    settings = {**IBP, **SMALL, "train__epochs": 1, "optimizer__name": "sgd", "optimizer__lr": 0.01}
    flags = toys.flags(toy, tmp_path / "sweep", **settings)
    result = cli("sweep", *flags, "--grid=objective.alpha=0.2,0.9")
    assert "Training together" in result.out and "Proved" in result.out
    alone = train(**settings, objective__alpha=0.9)
    toys.assert_same_run(tmp_path / "sweep" / "objective.alpha=0.9", alone.path, 1e-3)
    summary = json.loads((tmp_path / "sweep" / "summary.json").read_text())
    assert summary["rows"][1]["proved_accuracy"]["mean"] == toys.rows(alone.path)[0]["score"]


@pytest.mark.cuda
def test_a_run_on_a_gpu_is_captured_and_proves(train):
    result = train(**IBP, execution__device="cuda", optimizer__lr=0.02, train__epochs=4)
    assert "as a CUDA graph" in result.out and "goes on without" not in result.out + result.err
    assert toys.rows(result.path)[-1]["score"] > 0.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threat__norm": "l1"}, "linf or l2"),
        ({"threat__others": "l2:0.5"}, "threat.others"),
        ({"augment__mixup": 0.2}, "hard labels"),
        ({"preconditioner__name": "kfac"}, "preconditioner"),
        ({"objective__alpha": 2}, "objective.alpha"),
        ({"objective__alpha": 0.1, "attack__name": "none"}, "no effect"),
        ({"objective__eps_ratio": 0}, "objective.eps_ratio"),
        ({**SMALL, "model__options": "{convs=[[4,4]]}"}, "kernel, stride"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_a_folder_is_made(train, settings, cause):
    result = train(**IBP | settings)
    assert result.status == 2 and cause in result.err and not result.path.exists()


def test_a_layer_with_no_rule_is_refused_by_name(toy, tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.LayerNorm(192), nn.Linear(192, 3))
    with pytest.raises(InputError, match=r"(?s)layer_norm.*objective gaussian"):
        fnrobust.train(model=module, data=toy, set={"objective.name": "ibp"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_cnn7_has_the_published_layers():
    with torch.device("meta"):
        module = models.create_model(models.ModelSpec("cnn7", 10, 3, 32))
    shapes = [tuple(p.shape[:2]) for p in module.parameters() if p.ndim > 1]
    convs = [(64, 3), (64, 64), (128, 64), (128, 128), (128, 128)]
    assert shapes == [*convs, (512, 128 * 16 * 16), (10, 512)]


def test_no_attacker_of_the_recipes_radius_moves_black_or_white_across_a_threshold():
    options = config.load("mnist-certified").model.options | {"convs": [[2, 4, 2]], "hidden": 4}
    module = models.create_model(models.ModelSpec("cnn7", 10, 1, 4, options=options), seed=0)
    pixels = torch.tensor([0.3, 0.4, 0.5, 0.7]).view(1, 1, 1, 4)
    wanted = torch.tensor([[0, 1, 1, 1], [0, 0, 0.5, 1], [0, 0, 0, 1]])
    torch.testing.assert_close(module[0](pixels)[0, :, 0], wanted)
    x = torch.eye(4).view(1, 1, 4, 4)
    region = bounds.region_of(attacks.linf(0.3), x)
    assert not bounds.intervals(bounds.trace(module, x).bind(), region).values[-1].radius.any()
