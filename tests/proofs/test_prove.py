"""`prove` against exact answers, on models that are moved to just either side of being robust."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from fnrobust import bounds, threats
from fnrobust.proofs import Verdict, _collapse, _deadline, _prove, prove


def perceptron(*widths):
    layers = [nn.Flatten()]
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    for layer in layers[1::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers[:-1]).requires_grad_(False)


class Residual(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 3, 2, padding=1), nn.BatchNorm2d(3), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(3, 3, 1), middle, nn.Conv2d(3, 3, 1))
        self.head = perceptron(48, 8, 3)

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.1)
        return self.head(torch.relu(x + self.block(x)))


def margin(model, x):
    logits = model(x)
    return logits[:, 0] - logits[:, 1:].amax(1)


def raised(graph, by):
    """The graph, with that much added to the logit of class 0."""
    name = graph.calls[-1].args[-1].name
    bias = graph.weights[name].clone()
    bias[0] += by
    return bounds.Graph(graph.calls, {**graph.weights, name: bias}, graph.dtype)


def exact_margin(model, x, eps):
    """The least margin of class 0 under Linf, by a mixed-integer program for each other class."""
    *hidden, (last, last_bias) = [
        (layer.weight.double().numpy(), layer.bias.double().numpy()) for layer in model[1::2]
    ]
    pixels, units, big = x.numel(), sum(len(bias) for _, bias in hidden), 30
    variables = np.eye(pixels + 2 * units)  # The pixels, then each layer's outputs and switches.
    inputs, used, constraints, is_switch = variables[:pixels], pixels, [], [0] * pixels
    for weight, bias in hidden:
        h, on = np.split(variables[used : used + 2 * len(bias)], 2)
        z = weight @ inputs
        constraints += [(h - z, bias, np.inf), (h - z + big * on, -np.inf, bias + big)]
        constraints += [(h - big * on, -np.inf, 0)]
        is_switch += [0] * len(bias) + [1] * len(bias)
        inputs, used = h, used + 2 * len(bias)
    low, high = np.zeros(used), np.where(is_switch, 1.0, big)
    low[:pixels], high[:pixels] = (x - eps).clamp(0, 1).flatten(), (x + eps).clamp(0, 1).flatten()
    options = {"integrality": is_switch, "bounds": (low, high), "constraints": constraints}
    return min(
        optimize.milp((last[0] - last[k]) @ inputs, **options).fun + last_bias[0] - last_bias[k]
        for k in range(1, len(last))
    )


def sampled_margin(model, x, threat):
    """The least margin of class 0 that many short attacks find."""
    x = x.expand(300, *x.shape)
    z = threat.project(x + torch.randn_like(x), x)
    for size in torch.logspace(0, -3, 40):
        grad = torch.func.grad(lambda z: margin(model, z).sum())(z)
        z = threat.project(z - size * threat.eps * threat.ascend(grad), x)
    return float(margin(model, z).min())


@pytest.fixture
def without_attack(monkeypatch):
    """Then nothing but sound bounds stands between a broken image and a proof."""
    monkeypatch.setattr(_prove, "_attack", lambda *args: None)


def check_against_solver(widths, count, device="cpu"):
    model, x, threat = perceptron(*widths), torch.rand(count, 1, 1, widths[0]), threats.linf(0.3)
    exact = [exact_margin(model, image, 0.3) for image in x]
    model, x = model.to(device), x.to(device)
    graph, provers = bounds.trace(model, x), set()
    for image, least in zip(x, exact, strict=True):
        robust = prove(raised(graph, 1e-3 - least), image, 0, threat, seconds=60)
        assert robust.proved and robust.adversarial is None
        provers.add(robust.proved_by)
        broken = prove(raised(graph, -1e-3 - least), image, 0, threat, seconds=60)
        assert not broken.proved
        assert margin(model, broken.adversarial[None]) < least + 1e-3
        assert (broken.adversarial - image).abs().max() <= 0.3 + 1e-6
    return provers


def test_it_agrees_with_a_mixed_integer_solver():
    assert "branching" in check_against_solver((5, 8, 8, 3), 3)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(6, 3), (2, 12, 2), (3, 6, 6, 6, 4), (12, 14, 10, 3)])
def test_it_agrees_on_other_shapes(widths):
    check_against_solver(widths, 4)


@pytest.mark.cuda
def test_it_agrees_on_a_device():
    check_against_solver((5, 8, 8, 3), 1, "cuda")


def test_leaves_alone_give_the_adversarial_image(monkeypatch):
    monkeypatch.setattr(_prove, "_ATTACK_STEPS", 1)
    check_against_solver((3, 10, 6, 2), 2)


@pytest.mark.parametrize(
    ("middle", "threat", "device"),
    [
        (nn.ReLU(), threats.linf(0.1), "cpu"),
        (nn.ReLU(), threats.l2(0.2), "cpu"),
        (nn.SiLU(), threats.linf(0.1), "cpu"),
        (nn.MaxPool2d(3, 1, 1), threats.linf(0.1), "cpu"),
        pytest.param(nn.LeakyReLU(0.2), threats.linf(0.1), "cpu", marks=pytest.mark.slow),
        pytest.param(nn.SiLU(), threats.l2(0.2), "cuda", marks=pytest.mark.cuda),
    ],
)
def test_it_proves_more_than_crown_and_nothing_false(middle, threat, device, without_attack):
    model = Residual(middle).eval().requires_grad_(False).to(device)
    x, y = torch.rand(1, 1, 3, 3, device=device), torch.tensor([0], device=device)
    graph = bounds.trace(model, x)
    by_crown = float(bounds.proved_margins(graph, x, y, threat).min())
    attacked = sampled_margin(model, x[0], threat)
    assert prove(raised(graph, -(by_crown + attacked) / 2), x[0], 0, threat, seconds=60).proved
    assert not prove(raised(graph, -attacked - 1e-4), x[0], 0, threat, seconds=0.5).proved


def test_the_collapsed_network_covers_the_float32_model_and_its_ranges_are_tighter():
    model, x, threat = (
        perceptron(2, 16, 16, 16, 2),
        torch.full((1, 1, 1, 2), 0.5),
        threats.linf(0.2),
    )
    graph, region = bounds.trace(model, x), bounds.region_of(threat, x.double())
    known = bounds.crown(graph.bind(dtype=torch.float64), region, rounding=True)
    collapsed = _collapse.Collapsed(known, _deadline.Deadline.after(60))
    grid = torch.cartesian_prod(*[torch.linspace(-0.1999, 0.1999, 100)] * 2)
    points = x + grid.reshape(-1, 1, 1, 2)
    variables = (points - region.box.centre).flatten(1).T
    for layer, (index, units) in zip(
        collapsed.problem.layers, collapsed._units.items(), strict=True
    ):
        z = bounds.forward(graph.bind()[:index], points)[:, units].T.double()
        assert ((z - layer.matrix @ variables - layer.bias).abs() <= layer.slack).all()
        assert ((layer.low <= z) & (z <= layer.high)).all() and layer.slack.max() < 1e-3
        variables = torch.cat([variables, z.relu() - layer.centre])
    assert (layer.high - layer.low).sum() < 0.95 * 2 * known.values[index - 1].radius[
        0, units
    ].sum()


def test_stable_relus_beside_another_activation():
    model = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    x = torch.full((1, 1, 2, 2), 0.5)
    graph = raised(bounds.trace(model, x), -5)
    assert prove(graph, x[0], 0, threats.linf(0.3), seconds=60).adversarial is not None


@pytest.fixture(scope="module")
def needs_tuning():
    """The arguments of `prove` for an image that is robust, though CROWN cannot show it."""
    torch.manual_seed(0)
    model, x = perceptron(5, 8, 8, 3), torch.rand(1, 1, 5)
    graph = raised(bounds.trace(model, x[None]), 0.01 - exact_margin(model, x, 0.3))
    arguments = graph, x, 0, threats.linf(0.3)
    assert prove(*arguments, seconds=60).proved_by in ("slopes", "branching")
    return arguments


def test_it_is_undecided_whenever_the_time_runs_out(needs_tuning, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(_deadline, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    for seconds in (0, 4, 10, 30):
        start = next(ticks)
        assert prove(*needs_tuning, seconds=seconds) == Verdict()
        assert next(ticks) < start + seconds + 10


@pytest.mark.parametrize("limit", ["_MOST_UNITS", "_MOST_ENTRIES"])
def test_too_large_a_problem_is_undecided(needs_tuning, monkeypatch, limit):
    monkeypatch.setattr(_collapse, limit, 3)
    assert prove(*needs_tuning, seconds=60) == Verdict()


@pytest.mark.parametrize("by", [torch.nan, torch.inf, 1e30])
def test_a_logit_that_may_not_be_finite_is_no_proof(needs_tuning, by):
    graph, *rest = needs_tuning
    assert prove(raised(graph, by), *rest, seconds=60) == Verdict()
