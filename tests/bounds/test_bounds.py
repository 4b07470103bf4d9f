"""Bounds hold at every point that is tried, and are exact where a closed form says what is."""

import dataclasses
import functools
import math
from typing import NamedTuple

import pytest
import torch
from every_operation import ACTIVATIONS, CLASSES, NETWORKS, SHAPE
from scipy.optimize import minimize
from torch import nn

from fnrobust import bounds, random, threats
from fnrobust.bounds import Interval, crown, intervals, margins, proved_margins, region_of
from fnrobust.bounds._linear import Convolution
from fnrobust.bounds._table import RULES
from fnrobust.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

THREATS = {"linf": threats.linf(0.03), "l2": threats.l2(0.15)}


class Case(NamedTuple):
    module: nn.Module
    graph: bounds.Graph
    x: torch.Tensor
    y: torch.Tensor


@functools.cache
def case_of(name, device="cpu", seed=0):
    torch.manual_seed(seed)
    module = NETWORKS[name]().to(device).eval().requires_grad_(False)
    x = (1.2 * torch.rand(3, *SHAPE) - 0.1).clamp(0, 1).to(device)
    if seed:
        graph = dataclasses.replace(case_of(name).graph, weights=module.state_dict())
    else:
        graph = bounds.trace(module, x)
    return Case(module, graph, x, module(x.clone()).argmax(1))


def margins_at(module, z, y):
    return (bounds.margin_rows(y, CLASSES, z.dtype) @ module(z.clone())[..., None])[..., 0]


def points_of(module, threat, x, y):
    """Random points, and the steps of an attack on each margin."""
    points = [x, *(threat.sample(random.key(seed, x.device), x) for seed in range(5))]
    for other in range(CLASSES - 1):
        z = x
        for step in range(5):
            z = z.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(margins_at(module, z, y)[:, other].sum(), z)
            z = threat.project(z.detach() - threat.eps / (step + 1) * threat.ascend(gradient), x)
            points.append(z)
    return points


def values_at(network, z):
    values = [z]
    for node in network[1:]:
        values.append(node.rule(*(values[i] for i in node.inputs)))
    return values


def draw_from(interval):
    """Half of the entries lie at an end."""
    return interval.centre + interval.radius * (4 * torch.rand_like(interval.centre) - 2).clamp(
        -1, 1
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_the_graph_computes_what_the_module_does_for_any_number_of_images(name):
    module, graph, _, _ = case_of(name)
    z = torch.rand(5, *SHAPE)
    torch.testing.assert_close(bounds.forward(graph.bind(), z), module(z.clone()))


def test_the_networks_use_every_rule():
    used = {call.build for name in NETWORKS for call in case_of(name).graph.calls}
    # test_trace has a program with the two core operations.
    assert {name for name, build in RULES.items() if build not in used} == {"addmm", "convolution"}


@pytest.mark.parametrize(
    ("seed", "scale"),
    [(0, 1), *(pytest.param(i, 4.0 ** (i - 3), marks=pytest.mark.slow) for i in range(1, 6))],
)
@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.parametrize("name", NETWORKS)
def test_no_sampled_or_attacked_point_lies_outside_the_bounds(name, norm, seed, scale):
    module, graph, x, y = case_of(name, seed=seed) if seed else case_of(name)
    threat, network = THREATS[norm].with_radius(scale * THREATS[norm].eps), graph.bind()
    found = crown(graph.bind(dtype=torch.float64), region_of(threat, x.double()), rounding=True)
    by_intervals = proved_margins(graph, x, y, threat, method="ibp")
    by_crown = margins(found, y)
    assert by_intervals.isfinite().all()
    assert (by_crown >= by_intervals - 1e-12).all()
    assert scale > 1 or (by_crown > by_intervals).any()
    for z in points_of(module, threat, x, y):
        assert (margins_at(module, z, y) >= by_crown).all()
        for value, interval in zip(values_at(network, z), found.values, strict=True):
            assert ((value - interval.centre).abs() <= interval.radius + 1e-12).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_each_step_backwards_is_exact_if_linear_and_otherwise_a_lower_bound(name):
    _, graph, x, _ = case_of(name)
    found = crown(graph.bind(dtype=torch.float64), region_of(threats.linf(0.1), x.double()))
    for index, node in enumerate(found.network[1:], 1):
        rows = torch.randn(len(x), 8, *node.shape, dtype=torch.float64)
        rows *= torch.rand_like(rows) < 2 / math.prod(node.shape)  # So that no gap hides a fault.
        on_inputs, constant = bounds.backward(found, rows, index, index - 1)
        inputs = {i: draw_from(found.values[i]) for i in node.inputs}
        line = constant + sum(bounds.dot(on_inputs[i], inputs[i]) for i in inputs)
        gap = bounds.dot(rows, node.rule(*(inputs[i] for i in node.inputs))) - line
        assert gap.min() > -1e-9
        assert gap.max() < 1e-9 or isinstance(node.rule, bounds.Nonlinear)


@pytest.mark.parametrize("name", NETWORKS)
def test_bounds_close_in_on_a_point(name):
    module, graph, x, y = case_of(name)
    found = proved_margins(graph, x, y, threats.linf(0.0))
    torch.testing.assert_close(found.float(), margins_at(module, x, y), rtol=0, atol=0.01)


def test_lines_and_intervals_enclose_each_activation_however_wide_the_range():
    network = case_of("activations").graph.bind(dtype=torch.float64)
    rules = [node.rule for node in network if isinstance(node.rule, bounds.Nonlinear)]
    assert len(rules) == len(ACTIVATIONS)
    radius = torch.cat([torch.zeros(1), torch.logspace(-3, 2, 299)]).double()
    x = Interval(3 * torch.randn(300).double(), radius)
    z = x.centre + x.radius * torch.linspace(-1, 1, 401).double()[:, None]
    for rule in rules:
        values, lines, interval = rule(z), rule.relax(x), rule.interval(x)
        assert (lines.lower_slope * z + lines.lower_intercept <= values + 1e-8).all()
        assert (lines.upper_slope * z + lines.upper_intercept >= values - 1e-8).all()
        assert ((values - interval.centre).abs() <= interval.radius + 1e-8).all()


def test_slack_covers_the_rounding_of_torchs_own_activations():
    network = case_of("activations").graph.bind(dtype=torch.float64)
    rules = [node.rule for node in network if isinstance(node.rule, bounds.Nonlinear)]
    z = torch.randn(20_000) * torch.logspace(-3, 2, 20_000)
    x = Interval(z.double(), torch.zeros_like(z).double())
    for rule, (name, function) in zip(rules, ACTIVATIONS.items(), strict=True):
        exact, computed = rule.interval(x), function(z / 4 if name == "relu6" else z)
        slack = rule.slack([x], exact)
        assert ((computed - exact.centre).abs() <= (0 if slack is None else slack / 4)).all(), name


@functools.cache
def linear_case():
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(9, CLASSES)).double().eval()
    nn.init.constant_(module[0].weight, -3)
    x, y = torch.rand(2, 1, 3, 3).double(), torch.tensor([0, 2])
    rows = torch.func.jacrev(lambda z: margins_at(module, z, y).sum(0))(x).transpose(0, 1)
    return Case(module, bounds.trace(module, x), x, y), rows.flatten(2).detach()


@pytest.mark.parametrize("method", [intervals, crown])
@pytest.mark.parametrize(("build", "dual"), [(threats.linf, 1), (threats.l2, 2)])
def test_a_linear_models_closed_form_is_met(method, build, dual):
    (module, graph, x, y), rows = linear_case()
    x, threat = 0.25 + x / 2, build(torch.tensor([0.125, 0.25]).double())
    expected = margins_at(module, x, y) - threat.eps[:, None] * rows.norm(dual, dim=2)
    found = margins(method(graph.bind(), region_of(threat, x)), y)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    slack = expected - proved_margins(graph, x, y, threat)
    assert slack.min() > 0 and slack.max() < 2e-5


@pytest.mark.parametrize("eps", [0.0, 0.4, 1.0, 5.0])
def test_the_l2_ball_within_the_box_agrees_with_a_solver(eps):
    x, rows = torch.rand(1, 1, 3, 3).double(), torch.randn(1, 3, 1, 3, 3).double()
    x[0, 0, 0], rows[0, 2] = torch.tensor([0.0, 1.0, 0.01]), 0
    region, centre = region_of(threats.l2(eps), x), x.flatten().numpy()
    ball = {"type": "ineq", "fun": lambda z: eps**2 - ((z - centre) ** 2).sum()}
    for i, row in enumerate(rows[0].flatten(1).numpy()):
        solved = minimize(row.dot, centre, bounds=[(0, 1)] * 9, constraints=ball, tol=1e-10)
        assert float(region.minimum(rows)[0, i]) == pytest.approx(solved.fun, abs=1e-4)


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("stride", [(1, 1), (2, 3)])
def test_sparse_rows_go_back_through_a_convolution_as_its_gradient(stride, count):
    settings = {"padding": (2, 0), "dilation": (2, 1), "groups": 2, "extra": (0, 1)}
    rule = Convolution(torch.randn(6, 2, 3, 2), None, stride=stride, **settings)
    output, pull_back = torch.func.vjp(rule, torch.zeros(3, 4, 9, 8))
    rows = torch.zeros_like(output)
    rows.view(-1)[torch.randperm(rows.numel())[:count]] = torch.randn(count)
    rows[0, :, -1, -1] = rows[1, :, 0, 0] = count
    with torch.no_grad():
        torch.testing.assert_close(rule.transposed(rows, (4, 9, 8)), pull_back(rows))


def test_an_l2_ball_is_not_counted_once_where_pixels_are_used_twice():
    def model(x):
        repeated, broadcast = x.repeat(1, 2, 1, 1), x + x.new_zeros(2, 1, 1)
        return torch.stack([repeated.sum((1, 2, 3)), broadcast.sum((1, 2, 3))], 1)

    x = torch.full((1, 1, 1, 1), 0.5)
    logits = intervals(bounds.trace(model, x).bind(), region_of(threats.l2(0.1), x)).values[-1]
    torch.testing.assert_close(logits.radius, torch.full((1, 2), 0.2))


def test_crown_gives_the_bound_worked_out_by_hand():
    # For z in [-1/4, 3/4], the lines below relu(z) + relu(-z) add up to z, and the chords to
    # z/2 + 3/8.
    def model(x):
        z = x.flatten(1) - 0.25
        return z.relu() + (-z).relu()

    x = torch.full((2, 1, 1, 1), 0.5)
    found = crown(bounds.trace(model, x).bind(), region_of(threats.linf(0.5), x))
    rows = torch.tensor([[0.0, 1.0], [0.0, -1.0]]).expand(2, 2, 2)
    assert bounds.lower_bound(found, rows).tolist() == [[-0.25, -0.75]] * 2


class Scaled(nn.Module):
    """One logit from three pixels, as (x·a·b·c) @ w + shift - shift."""

    def __init__(self, a=1.0, b=1.0, c=1.0, w=(1.0, 0.0, 0.0), shift=0.0):
        super().__init__()
        self.register_buffer("factors", torch.tensor([a, b, c]))
        self.register_buffer("w", torch.tensor(w)[:, None])
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        a, b, c = self.factors
        return (x.flatten(1) * a * b * c) @ self.w + self.shift - self.shift


@functools.cache
def scaled_graph():
    return bounds.trace(Scaled(), torch.rand(1, 1, 1, 3))


@pytest.mark.parametrize(
    "settings",
    [
        {"shift": 2.0**24},  # A half is rounded away.
        {"w": (2.0**26, 1.0, -(2.0**26))},  # So it is here, in the usual order.
        {"a": 1e30, "b": 1e30, "c": 1e-30},  # It overflows, and infinity times 0 is NaN.
        {"a": 1e-30, "b": 1e-30, "c": 1e30},  # It underflows.
    ],
)
def test_what_holds_only_in_exact_arithmetic_is_not_proved(settings):
    x, y, threat = torch.full((1, 1, 1, 3), 0.5), torch.tensor([1]), threats.linf(0.0)
    assert proved_margins(scaled_graph(), x, y, threat) > 0.499
    graph = dataclasses.replace(scaled_graph(), weights=Scaled(**settings).state_dict())
    exact = crown(graph.bind(dtype=torch.float64), region_of(threat, x.double()))
    assert margins(exact, y) > 0
    assert proved_margins(graph, x, y, threat) <= 0


def test_slack_covers_a_long_sum_whose_every_addition_rounds_down():
    terms = torch.cat([torch.ones(1), torch.full((999,), 0.999 * 2.0**-24)])
    x = Interval(terms.double()[None], torch.zeros(1, 1000).double())
    rule = bounds.Dense(torch.ones(1, 1000).double())
    exact = rule.interval(x)
    error = float(exact.centre) - float(functools.reduce(torch.add, terms))
    assert error < float(rule.slack([x], exact)) < 1.02 * error


def test_a_tie_is_not_proved():
    x, y = torch.rand(1, 1, 2, 2), torch.tensor([0])
    graph = bounds.trace(lambda z: z.flatten(1)[:, [0, 0]], x)
    assert proved_margins(graph, x, y, threats.linf(0.0)) <= 0


@pytest.mark.parametrize("method", ["ibp", "crown"])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_weights_that_are_not_finite_or_overflow_prove_nothing(method, value):
    _, graph, x, y = case_of("deep")
    weights = {name: tensor.clone() for name, tensor in graph.weights.items()}
    weights["norm.bias"][0] = -value  # The ReLU would hide it.
    graph = dataclasses.replace(graph, weights=weights)
    assert (proved_margins(graph, x, y, THREATS["linf"], method=method) == -math.inf).all()


def test_chunks_and_other_images_change_nothing(monkeypatch):
    _, graph, x, y = case_of("deep")
    region = region_of(THREATS["linf"], x.double())
    together = margins(crown(graph.bind(dtype=torch.float64), region, rounding=True), y)
    monkeypatch.setattr("fnrobust.bounds._forward.chunk_size", lambda cost, device: 2)
    torch.testing.assert_close(proved_margins(graph, x[:1], y[:1], THREATS["linf"]), together[:1])


def test_when_the_time_is_out_the_rest_keep_their_intervals():
    _, graph, x, _ = case_of("deep")
    network, region = graph.bind(), region_of(THREATS["linf"], x)
    late = crown(network, region, out_of_time=lambda: True)
    torch.testing.assert_close(late.values, intervals(network, region).values)
    assert crown(network, region).values[-1].radius.sum() < late.values[-1].radius.sum() / 2


def least_margin(method, graph, threat, weights, x, y):
    return margins(method(graph.bind(weights, x.dtype), region_of(threat, x)), y).sum()


@pytest.mark.parametrize("method", [intervals, crown])
@pytest.mark.parametrize("norm", THREATS)
def test_gradients_agree_with_finite_differences_and_vmap_with_a_loop(method, norm):
    _, graph, x, y = case_of("deep")
    x, y = x[:1].double(), y[:1]
    weights = {k: t.double() for k, t in graph.weights.items() if t.is_floating_point()}
    change = {name: 1e-7 * torch.randn_like(tensor) for name, tensor in weights.items()}
    ends = {k: torch.stack([t + change[k], t - change[k]]) for k, t in weights.items()}

    def total(weights):
        return least_margin(method, graph, THREATS[norm], weights, x, y)

    after, before = torch.vmap(total)(ends)
    torch.testing.assert_close(after, total({name: both[0] for name, both in ends.items()}))
    gradient = torch.func.grad(total)(weights)
    predicted = sum((gradient[name] * change[name]).sum() for name in weights)
    assert float(predicted) == pytest.approx(float(after - before) / 2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name", "norm"),
    [(intervals, "deep", "l2"), (crown, "moves", "linf")],
)
def test_bounds_compile_as_one_graph(method, name, norm):
    _, graph, x, y = case_of(name)
    total = functools.partial(least_margin, method, graph, THREATS[norm])
    compiled = torch.compile(total, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(graph.weights, x, y), total(graph.weights, x, y))


def test_other_threat_models_are_refused():
    class Wider(threats.Linf):
        pass

    for threat in (threats.l1(1.0), Wider(0.1)):
        with pytest.raises(InputError, match="linf or l2"):
            region_of(threat, torch.rand(1, 1, 2, 2))


@pytest.mark.cuda
@pytest.mark.parametrize("name", NETWORKS)
def test_a_gpu_gives_the_same_bounds_and_they_hold_there(name):
    (_, graph, x, y), on_gpu = case_of(name), case_of(name, "cuda")
    for threat in THREATS.values():
        found = proved_margins(on_gpu.graph, on_gpu.x, y.cuda(), threat)
        torch.testing.assert_close(
            found.cpu(), proved_margins(graph, x, y, threat), rtol=0, atol=1e-4
        )
        assert (margins_at(on_gpu.module, on_gpu.x, y.cuda()) >= found).all()
