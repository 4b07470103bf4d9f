"""A quick form computes what the model does, whatever its code, and is in fact used."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fnrobust import attacks, evaluation, models, optim, random, training, tree
from fnrobust.speed import quick
from fnrobust.speed.quick.kernels import library, winograd
from fnrobust.speed.quick.layers import normalization

pytestmark = pytest.mark.skipif(not library.cpp_compiler(), reason="needs a C++ compiler")

WIDTH = 40
X, Y = random.uniform(random.key(0), (6, 3, 12, 12)), torch.arange(6) % 4


class Net(nn.Module):
    """Two convolutions and two batch norms, which `body(net, x)` joins as it likes."""

    def __init__(self, body):
        super().__init__()
        with random.forked(random.key(1)):
            self.stem, self.head = nn.Conv2d(3, WIDTH, 3, 1, 1), nn.Linear(WIDTH * 4, 4)
            self.a, self.b = (nn.Conv2d(WIDTH, WIDTH, 3, 1, 1, bias=bias) for bias in (True, False))
            self.m, self.n, self.body = nn.BatchNorm2d(WIDTH), nn.BatchNorm2d(WIDTH), body
            for norm in (self.m, self.n):
                for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                    nn.init.uniform_(tensor, 0.1, 0.6)

    def forward(self, x):
        return self.head(F.avg_pool2d(self.body(self, self.stem(x)), 6).view(len(x), -1))


class Straight(torch.autograd.Function):
    """BPDA: its gradient is not that of its forward pass."""

    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def preactivation(net, x):
    return net.b(F.relu(net.n(net.a(F.relu(net.m(x)))))) + x


def smooth(net, x):
    return net.b(F.silu(net.n(net.a(F.silu(net.m(x)))))) + x


def in_place(net, x):
    y = net.n(net.b(F.relu(net.m(net.a(x)), inplace=True)))
    y += x
    y.relu_()
    return y


def input_changed_afterwards(net, x):
    own = x.detach().clone()
    y = net.a(own)
    z = net.m(y)
    own.mul_(2)
    return net.b(x) + y + z


def without_gradient(net, x):
    with torch.no_grad():
        frozen = net.a(x)
    return (frozen + net.b(x)).relu()


def pooled(net, x, *geometry, inplace=False):
    y = F.avg_pool2d(F.silu(net.m(net.a(x)), inplace), *(geometry or [2]))
    return F.interpolate(y, 12)


def changed_after_silu(net, x):
    y = net.a(x).detach()
    z = F.silu(y)
    return y.mul_(2) + z + net.b(x)


BODIES = {
    "smooth": smooth,
    "pooled": pooled,
    "pooled in place": lambda net, x: pooled(net, x, inplace=True),
    "pooled with overlap": lambda net, x: pooled(net, x, 2, 1) + pooled(net, x, 2, 2, 1),
    "summed": lambda net, x: pooled(net, x, 2, 2, 0, False, True, 1),
    "pooled with an odd side": lambda net, x: pooled(net, x[..., 1:], 2, 2, 0, True),
    "pooled and read": lambda net, x: F.avg_pool2d(y := F.silu(net.a(x)), 2).repeat(1, 1, 2, 2) + y,
    "two activations": lambda net, x: F.silu(F.silu(net.m(x))).relu() + net.a(x),
    "changed after SiLU": changed_after_silu,
    "preactivation": preactivation,
    "in place": in_place,
    "read twice": lambda net, x: (y := net.a(x)) + net.m(y).relu() + y.relu(),
    "added to itself": lambda net, x: (y := net.a(x)) + y,
    "scaled sum": lambda net, x: torch.add(net.a(x), x, alpha=2) + net.b(x).add(1),
    "broadcast sum": lambda net, x: net.a(x) + x.mean((2, 3), keepdim=True),
    "in a list": lambda net, x: torch.stack([net.a(x), net.m(x)]).sum(0),
    "by keyword": lambda net, x: F.conv2d(input=x, weight=net.a.weight, padding="same"),
    "computed weights": lambda net, x: net.m(F.conv2d(x, net.a.weight.tanh(), None, 1, 1)),
    "one layer, two norms": lambda net, x: net.m(net.a(x)) * net.n(net.a(x)),
    "custom function": lambda net, x: Straight.apply(net.a(x)) + Straight.apply(net.m(x)),
    "branch on a value": lambda net, x: net.a(x) if net.b(x).mean() > 0 else net.m(x),
    "input changed afterwards": input_changed_afterwards,
    "without gradient": without_gradient,
}


@pytest.fixture
def calls(monkeypatch):
    """The kernels that ran, with the convolutions that took in a ReLU counted apart."""
    counts = Counter()

    def counted(name, *arguments):
        with_relu = name == "forward" and arguments[4]
        counts["forward relu" if with_relu else name] += 1
        return library.call(name, *arguments)

    for module in (winograd, normalization):
        monkeypatch.setattr(module, "call", counted)
    return counts


def response(model, x=X):
    def loss(z):
        logits = model(z)
        return F.cross_entropy(logits, Y[: len(z)]), logits

    return tree.value_and_grad(loss, x)[1:]


def assert_same_response(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    assert (found[1] - expected[1]).norm() < 1e-2 * expected[1].norm()


@pytest.mark.parametrize("body", BODIES)
def test_a_model_keeps_its_logits_and_gradient(body, calls):
    net = Net(BODIES[body]).eval().requires_grad_(body != "input changed afterwards")
    before, form = copy.deepcopy(net.state_dict()), quick.for_attacks(net, X)
    for x in (X, 1 - X[:1]):
        calls.clear()
        assert_same_response(response(form, x), response(net, x))
        assert calls["input_gradient"]
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_batch_norm_residual_and_relu_are_fused_and_nothing_runs_twice(calls):
    forms = [quick.for_attacks(Net(body).eval(), X) for body in (in_place, preactivation)]
    calls.clear()
    forms[0](X)
    assert calls == {"forward relu": 2}
    calls.clear()
    forms[1](X)
    assert calls == {"normalize": 1, "forward relu": 1, "forward": 1}
    twice = quick.for_attacks(Net(BODIES["read twice"]).eval(), X)
    calls.clear()
    twice(X)
    assert calls == {"forward": 1, "normalize": 1}


def test_silu_and_pooling_join_batch_norm(calls):
    module = models.create_model(models.ModelSpec("quick_cnn")).eval()
    form = quick.for_attacks(module, x := random.uniform(random.key(0), (2, 3, 32, 32)))
    calls.clear()
    with torch.profiler.profile() as profile:
        found = response(form, x)
    assert calls == {"forward": 4, "input_gradient": 4, "normalize": 5, "normalize_gradient": 5}
    assert "aten::avg_pool2d" not in {event.key for event in profile.key_averages()}
    assert_same_response(found, response(module, x))


def test_silu_and_pooling_have_second_derivatives():
    net, found = Net(lambda net, x: pooled(net, F.silu(net.n(x)))).eval(), []
    for model in (quick.for_attacks(net, X), net):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        found.append((slope, *torch.autograd.grad(slope.square().sum(), x)))
    assert_same_response(*found)


def test_a_form_that_disagrees_is_not_used(monkeypatch):
    net = Net(preactivation).eval()
    monkeypatch.setattr(
        winograd, "conv3x3", lambda x, weight, *_: F.conv2d(x, weight.mT, padding=1)
    )
    assert quick.for_attacks(net, X) is net


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_is_right(reentrant):
    net = Net(lambda net, x: checkpoint(preactivation, net, x, use_reentrant=reentrant)).eval()
    found = []
    for model in (quick.for_attacks(net, X), Net(preactivation).eval()):
        model(x := X.clone().requires_grad_()).square().sum().backward()
        found.append((model(x), x.grad))
    assert_same_response(*found)


def test_weights_that_change_in_place_are_prepared_anew():
    net = Net(in_place).eval()
    form = quick.for_attacks(net, X)
    form(X)
    with torch.no_grad():
        net.m.running_mean.add_(1), net.b.weight.mul_(2)
    assert_same_response(response(form), response(net))


def test_without_kernels_the_form_still_folds(monkeypatch, calls):
    monkeypatch.setattr(library, "library", lambda sources: None)
    net = Net(in_place).eval()
    form = quick.for_attacks(net, X)
    with torch.profiler.profile() as profile:
        found = response(form)
    assert not calls and not any("batch_norm" in event.key for event in profile.key_averages())
    assert_same_response(found, response(net))


@pytest.mark.parametrize("geometry", [(4, 2, 1), (3, 1, 0), ((3, 2), (2, 3), (0, 1))])
def test_the_quick_first_layer_has_the_gradient_of_a_convolution(geometry):
    net = nn.Sequential(nn.Conv2d(3, 5, *geometry), nn.Flatten())
    form = quick.for_attacks(net, X)
    with torch.profiler.profile() as profile:
        found = response(form)
    assert any("col2im" in event.key for event in profile.key_averages())
    assert_same_response(found, response(net))


@pytest.mark.parametrize("stride", [2, (1, 5)])
def test_a_strided_shortcut_has_the_gradient_of_a_convolution(stride):
    net = nn.Sequential(nn.Conv2d(3, 6, 2), nn.Conv2d(6, 5, 1, stride), nn.Flatten())
    form = quick.for_attacks(net, X)
    assert form is not net
    assert_same_response(response(form), response(net))


def trained(execution, *, training_mode=False, body=smooth, stacked=False):
    """The state after two steps."""
    attack = attacks.pgd(attacks.l2(0.5), steps=2)
    objective = training.adversarial(attack, attack_in_training_mode=training_mode)
    method = training.Method(objective, optim.sgd(0.05, momentum=0.9))
    trainer = training.make_trainer(
        models.functional(Net(body)), method, execution, stacked=stacked
    )
    state, batch = trainer.init(random.key(2)), training.Batch(X, Y)
    if stacked:
        state, batch = tree.stack([state, trainer.init(random.key(3))]), tree.stack([batch, batch])
    for _ in range(2):
        state, _ = trainer.step(state, batch)
    return tree.unstack(state)[0] if stacked else state


@pytest.mark.parametrize(
    ("execution", "how"),
    [
        ({}, {}),
        ({}, {"training_mode": True}),
        ({}, {"stacked": True}),
        ({"compile": True, "backend": "aot_eager"}, {}),
    ],
    ids=["eager", "training mode", "stacked", "compiled"],
)
def test_tuned_steps_are_the_plain_ones(execution, how, calls):
    plain = trained(training.Execution(tuned=False), training_mode="training_mode" in how)
    assert not calls
    tuned = trained(training.Execution(**execution), **how)
    choosing, steps = 2, 2 * (1 + ("stacked" in how))
    trial = "stacked" in how or "compile" in execution  # These first try an eager step.
    assert calls["weight_gradient"] == 2 * (choosing + trial + steps)  # There are two layers.
    torch.testing.assert_close(tuned[:3], plain[:3], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("factory", [training.fgsm_pgi, training.nuat, training.free])
def test_tuned_one_step_methods_are_the_plain_ones(factory, calls):
    def after(tuned):
        method = training.Method(factory(attacks.l2(0.5)), optim.sgd(0.02))
        how = models.functional(Net(smooth)), method, training.Execution(tuned=tuned)
        trainer = training.make_trainer(*how, sizes=training.Sizes(6, 4, X.shape[1:], 6))
        state, batch = trainer.init(random.key(2)), training.Batch(X, Y).at(torch.arange(6))
        state = trainer.step(state, batch)[0]
        calls.clear()
        state = trainer.step(state, batch)[0]
        return state.params, state.objective.shared

    torch.testing.assert_close(after(False), after(True), rtol=1e-3, atol=2e-5)
    passes = {training.fgsm_pgi: 3, training.nuat: 4, training.free: 1}[factory]
    assert calls["forward"] == 2 * passes  # Both layers, in the attack as in the loss.


def test_the_attacks_precision_lowers_its_passes_alone():
    seen = set()

    def watched(net, x):
        seen.add((net.training, x.dtype))
        return smooth(net, x)

    lowered = trained(training.Execution(tuned=False, attack_precision="bfloat16"), body=watched)
    assert (False, torch.bfloat16) in seen and (True, torch.bfloat16) not in seen
    plain = trained(training.Execution(tuned=False))
    torch.testing.assert_close(lowered.params, plain.params, rtol=0, atol=1e-3)


def test_verdicts_come_from_the_unmodified_model(monkeypatch):
    """A form that lies after it was checked can claim what it likes."""
    net, threat = Net(smooth).eval(), attacks.linf(1e-4)
    labels, real, used = net(X).argmax(1), winograd.conv3x3, []

    def lying(x, *rest):
        used.append(len(x))
        return real(x, *rest) * (-30 if len(x) > 4 else 1)

    expected = evaluation.evaluate(net, X, labels, threat, "pgd").robust_correct
    monkeypatch.setattr(winograd, "conv3x3", lying)
    assert evaluation.evaluate(net, X, labels, threat, "pgd").robust_correct == expected == len(X)
    assert len(X) in used
