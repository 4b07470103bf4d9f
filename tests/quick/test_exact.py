"""Random networks give the same values and gradients in their quick form, on paths never tried.

A network is a list of moves. It makes them only for bright images, and is tried on dark ones.
"""

import copy
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fnrobust import attacks, evaluation, models, optim, random, training
from fnrobust.speed import quick
from fnrobust.speed.check import contrast
from fnrobust.speed.quick.kernels import library, winograd
from fnrobust.speed.quick.layers import normalization

pytestmark = pytest.mark.skipif(not library.cpp_compiler(), reason="needs a C++ compiler")

WIDTH = 16
DARK = random.uniform(random.key(0), (2, 3, 4, 4)) / 4
BRIGHT = [0.5 + random.uniform(random.key(seed), (3, 3, 4, 4)) for seed in (1, 2)]


class Net(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves = moves
        with random.forked(random.key(3)):
            self.stem, self.last = nn.Conv2d(3, WIDTH, 3, 1, 1), nn.Conv2d(WIDTH, WIDTH, 3, 1, 1)
            self.conv, self.point = nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), nn.Conv2d(WIDTH, WIDTH, 1)
            self.norm, self.head = nn.BatchNorm2d(WIDTH), nn.Linear(WIDTH * 16, 4)
            for tensor in (self.norm.weight, self.norm.bias, self.norm.running_var):
                nn.init.uniform_(tensor, 0.3, 1)

    def forward(self, x):
        self.notes = []
        kept = [self.stem(x)]
        if x.detach().mean() > 0.5:
            for name, *back in self.moves:
                h, other = (kept[-1 - each % len(kept)] for each in back)
                kept.append(MOVES[name](self, h, other))
        return self.head(self.last(kept[-1]).flatten(1))


class Straight(torch.autograd.Function):
    """Its gradient is not that of its forward pass, and it counts on torch's layout."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * grad * (x.stride(3) + 1)


class Reversed(torch.autograd.Function):
    """It makes no call at all."""

    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Swapped(torch.autograd.Function):
    """It never reads the tensor that gets its gradient."""

    forward = staticmethod(lambda ctx, x, other: other * 2)
    backward = staticmethod(lambda ctx, grad: (grad, None))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: grad / 2)


class Convolved(torch.autograd.Function):
    """It returns a layer's output as its own."""

    @staticmethod
    def forward(ctx, x, layer, recording):
        with torch.set_grad_enabled(recording):
            return layer(x)

    backward = staticmethod(lambda ctx, grad: (grad.flip(0), None, None))


def squashed(x: torch.Tensor) -> torch.Tensor:
    x.view(-1).mul_(0.5)
    return x.reshape(x.shape).tanh()


@cache
def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(squashed)


def then(change):
    """A move that does something to h, or to the network, and goes on with h."""
    return lambda net, h, other: (change(net, h), h)[1]


def noted(look):
    return then(lambda net, h: net.notes.append(look(h)))


def hooked(net, h):
    if h.requires_grad:
        h.register_hook(lambda grad: None if grad is None else grad * 2)


def with_module_hooks(net, h, other):
    outputs = []
    handles = [
        net.conv.register_forward_hook(lambda layer, x, y: outputs.append(y)),
        net.norm.register_full_backward_hook(lambda layer, dx, dy: (dx[0] * 2,)),
    ]
    y = net.norm(net.conv(h)).relu()
    for handle in handles:
        handle.remove()
    return y + outputs[0]


def saliency(net, h, other, again=False):
    """A gradient for activations that were passed by, and for weights."""
    y = net.conv(h)
    z = net.norm(y)
    wanted = [y, z, net.conv.weight, net.norm.weight]
    total = F.silu(z).square().mean() + (z + other).relu().mean()
    grads = torch.autograd.grad(total, wanted, retain_graph=True, create_graph=again)
    return z + 100 * (grads[0] + grads[1]) + grads[2].sum() + grads[3].sum()


def inside(context):
    def move(net, h, other):
        with context():
            y = net.conv(h).relu() + other
        return y.clone().float() + h

    return move


def along(net, h, other):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net.conv(forward_ad.make_dual(h, h.tanh())).relu()).tangent


def in_a_thread(net, h, other):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tanh, h).result()


def refused(net, h, other):
    try:
        return F.conv2d(h, net.conv.weight, net.conv.bias[1:], padding=1)
    except RuntimeError:
        return h


class Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is F.conv2d else result


LAYERS = {
    "conv": lambda net, h, other: net.conv(h),
    "point": lambda net, h, other: net.point(h),
    "norm": lambda net, h, other: net.norm(h),
    "conv and norm": lambda net, h, other: net.norm(net.conv(h)),
    "block": lambda net, h, other: net.norm(net.conv(h)).add_(other).relu_(),
    "preactivation": lambda net, h, other: net.conv(net.norm(h).relu()) + other,
    "relu": lambda net, h, other: F.relu(h),
    "relu in place": lambda net, h, other: F.relu(h, inplace=True),
    "silu": lambda net, h, other: F.silu(h),
    "silu in place": lambda net, h, other: F.silu(h, inplace=True),
    "pool": lambda net, h, other: F.interpolate(F.avg_pool2d(h, 2), scale_factor=2),
    "sum": lambda net, h, other: h + other,
    "sum in place": lambda net, h, other: h.add_(other),
    "gate": lambda net, h, other: h * net.point(other.mean((2, 3), keepdim=True)).sigmoid(),
    "joined": lambda net, h, other: F.max_pool2d(torch.cat([h, other], 2), (2, 1)),
}
ODDITIES = {
    "view": then(lambda net, h: h.view(-1).clamp_(-0.1, 0.1)),
    "reshape": then(lambda net, h: h.reshape(len(h), -1).mul_(2)),
    "flatten": then(lambda net, h: h.flatten(2).add_(1)),
    "contiguous": then(lambda net, h: h.contiguous().mul_(-1)),
    "copy to channels-last": then(lambda net, h: h.to(memory_format=torch.channels_last).mul_(2)),
    "channels-last": lambda net, h, other: h.contiguous(memory_format=torch.channels_last),
    "permuted": then(lambda net, h: h.permute(0, 2, 3, 1).reshape(-1).mul_(2)),
    "slice": then(lambda net, h: h[:, :2].zero_()),
    "item": then(lambda net, h: h.__setitem__(0, 1.0)),
    "alias": lambda net, h, other: h.view_as(h),
    "strided": lambda net, h, other: h.as_strided(h.shape, (256, 16, 1, 4)),
    "scaled": then(lambda net, h: h.mul_(0.5)),
    "out": then(lambda net, h: torch.add(h.detach(), 1, out=h.detach())),
    "data": then(lambda net, h: h.data.sub_(0.2)),
    "new data": then(lambda net, h: setattr(h, "data", h.data.cos())),
    "array": then(lambda net, h: h.detach().numpy().reshape(-1)[:40].fill(0)),
    "detached": lambda net, h, other: h.detach() + other,
    "strides": noted(lambda h: (h.stride(), h.is_contiguous())),
    "address": noted(lambda h: h.data_ptr() == h.reshape(-1).data_ptr()),
    "requires grad": noted(lambda h: h.requires_grad),
    "branch": lambda net, h, other: h.tanh() if h.sum() > other.sum() + 1 else net.conv(other),
    "noise": lambda net, h, other: F.dropout(h, 0.3) + torch.rand_like(other),
    "function": lambda net, h, other: Straight.apply(h),
    "idle function": lambda net, h, other: Reversed.apply(h),
    "blind function": lambda net, h, other: Swapped.apply(h, other),
    "function in place": lambda net, h, other: Doubled.apply(h),
    "layer in a function": lambda net, h, other: Convolved.apply(h, net.conv, False).relu(),
    "graph in a function": lambda net, h, other: Convolved.apply(h, net.conv, True).relu(),
    "tensor hook": then(hooked),
    "module hooks": with_module_hooks,
    "saliency": saliency,
    "second derivative": lambda net, h, other: saliency(net, h, other, again=True),
    "no grad": inside(torch.no_grad),
    "counted": inside(lambda: FlopCounterMode(display=False)),
    "inference": inside(torch.inference_mode),
    "checkpoint": lambda net, h, other: checkpoint(
        lambda z: net.conv(z).relu() + other, h, use_reentrant=False
    ),
    "reentrant checkpoint": lambda net, h, other: checkpoint(
        lambda z: net.conv(z).relu(), h, use_reentrant=True
    ),
    "forward mode": along,
    "vmap": lambda net, h, other: torch.vmap(lambda z: z.reshape(-1).sin().view_as(z))(h),
    "script": lambda net, h, other: scripted()(h),
    "thread": in_a_thread,
    "subclass": lambda net, h, other: net.conv(h.as_subclass(Marked)).as_subclass(torch.Tensor),
    "refused call": refused,
    "weights through data": then(lambda net, h: net.conv.weight.data.mul_(0.8)),
    "weights through an array": then(lambda net, h: net.conv.weight.detach().numpy()[0].fill(0)),
    "statistics": then(lambda net, h: net.norm.running_var.data.add_(0.5)),
    "other mode": lambda net, h, other: F.batch_norm(
        h, net.norm.running_mean, net.norm.running_var, training=not net.training
    ),
    "computed weights": lambda net, h, other: F.conv2d(
        h, Straight.apply(net.conv.weight), padding=1
    ),
    "activation as weights": lambda net, h, other: h + F.conv2d(h, other).mean() / 50,
}
MOVES = {**LAYERS, **ODDITIES}


@pytest.fixture(scope="module")
def calls():
    counts = Counter()

    def counted(name, *arguments):
        counts[name] += 1
        return library.call(name, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        for module in (winograd, normalization):
            patch.setattr(module, "call", counted)
        yield counts


def outcome(form, net, x):
    """Two passes' logits and gradients, and the network's state afterwards."""
    x, found = x.clone().requires_grad_(), {}
    with random.forked(random.key(4)):
        for number in range(2):
            found[f"logits {number}"] = logits = form(net, x)
            contrast(logits).backward()
    if net.training:
        found.update({f"gradient of {name}": p.grad for name, p in net.named_parameters()})
    found = {**found, **net.state_dict(), "gradient": x.grad}
    return {name: t.detach().float() for name, t in found.items() if t is not None}, net.notes


@cache
def tried_form():
    """On dark images, all these networks are one and the same."""

    def respond(form):
        attacked, _ = outcome(form.fixed(), Net([]).eval(), DARK)
        trained, _ = outcome(form, Net([]), DARK)
        return [], [*attacked.values(), *trained.values()]

    form = quick.quicken(respond, kernels="convolutions")
    assert form.kernels
    return form


def differences(moves, train, layout, x, calls):
    """What the quick form gets wrong, or None if torch itself refuses the network."""
    net = Net(moves).train(train).to(memory_format=layout)
    for parameter in net.parameters():  # Not the weights of the trial either.
        parameter.data.mul_(1.5)
    twin, form = copy.deepcopy(net), tried_form()
    try:
        expected, notes = outcome(quick.PLAIN, net, x)
    except RuntimeError:
        return None
    calls.clear()
    found, our_notes = outcome(form if train else form.fixed(), twin, x)
    assert calls["forward"] >= 2 and calls["input_gradient"] >= 2
    wrong = ["notes"] if our_notes != notes else []
    largest = max(t.norm() for name, t in expected.items() if name.startswith("gradient"))
    for name, truth in expected.items():
        allowed = 1e-3 * truth.norm() + 1e-5 * largest  # Some gradients are only rounding.
        if name not in found or not (found[name] - truth).norm() <= allowed:
            wrong.append(name)
    return wrong


def check(moves, train, layout, calls):
    """Rounding may move a unit across the kink of a ReLU, but not for two batches in a row."""
    with warnings.catch_warnings(action="ignore"):
        wrong = differences(moves, train, layout, BRIGHT[0], calls)
        assert not (wrong and differences(moves, train, layout, BRIGHT[1], calls)), wrong
    return wrong is not None


BACK = st.sampled_from([0, 0, 0, 1, 2])
MOVE = st.tuples(st.sampled_from(list(LAYERS)) | st.sampled_from(list(ODDITIES)), BACK, BACK)
LAYOUTS = st.sampled_from([torch.contiguous_format, torch.channels_last])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(MOVE, min_size=3, max_size=8), st.booleans(), LAYOUTS)
def test_a_random_network_is_the_same_in_its_quick_form(calls, moves, train, layout):
    assume(check(moves, train, layout, calls))


@pytest.mark.parametrize("oddity", ODDITIES)
def test_each_oddity_is_reproduced_wherever_it_falls_in_a_fused_layer(oddity, calls):
    layer = [("conv", 0, 0), ("norm", 0, 0), ("relu", 0, 0)]
    places = [
        [layer[0], (oddity, 0, 1), *layer[1:]],
        [*layer, (oddity, 0, 1)],
        [*layer, (oddity, 1, 3), ("sum", 0, 1)],
        [*layer[1:], (oddity, 2, 2), ("sum", 0, 1)],
    ]
    cases = [(places[0], True), *((moves, False) for moves in places)]
    ran = [check(moves, train, torch.contiguous_format, calls) for moves, train in cases]
    assert any(ran)


def test_a_compiled_part_runs_as_it_was_written(calls, monkeypatch):
    part = torch.compile(lambda h: h.view(-1).mul_(2).view_as(h), backend="eager", fullgraph=True)
    monkeypatch.setitem(MOVES, "compiled", lambda net, h, other: part(h))
    assert check([("conv", 0, 0), ("compiled", 0, 0)], False, torch.contiguous_format, calls)


@pytest.mark.parametrize("train", [False, True])
def test_autocast_gives_torchs_types_and_layouts(train):
    moves = [(name, 0, 1) for name in ("conv and norm", "relu", "strides", "view", "conv")]
    found = []
    for form in (tried_form() if train else tried_form().fixed(), quick.PLAIN):
        net = Net(moves).train(train)
        with torch.autocast("cpu", torch.bfloat16):
            logits = form(net, BRIGHT[0])
        found.append((logits, net.notes))
    torch.testing.assert_close(*found, rtol=0, atol=5e-3)


def test_vmap_finds_the_strides_of_a_channels_last_network(calls):
    assert check([("conv", 0, 0), ("vmap", 0, 0)], False, torch.channels_last, calls)


@pytest.mark.parametrize("oddity", ["view", "reshape", "contiguous", "strides"])
def test_views_are_views_where_nothing_is_fused(oddity, calls):
    net, x = Net([("conv", 0, 0), (oddity, 0, 0)]).eval(), BRIGHT[0]
    expected, form = (net(x), net.notes), tried_form()
    calls.clear()
    with torch.inference_mode():
        torch.testing.assert_close((form(net, x), net.notes), expected)
    torch.testing.assert_close((form.unfused()(net, x), net.notes), expected)
    assert calls["forward"] == 4
    stacked = torch.vmap(lambda z: form(net.last, z).view(-1).relu_())
    z = random.normal(random.key(0), (2, 1, WIDTH, 4, 4))
    torch.testing.assert_close(stacked(z), net.last(z[:, 0]).flatten(1).relu())


class Field(nn.Module):
    """Large enough for training and evaluation to choose the kernels."""

    def __init__(self, between):
        super().__init__()
        with random.forked(random.key(5)):
            self.stem, self.conv = nn.Conv2d(3, 48, 3, 1, 1), nn.Conv2d(48, 48, 3, 1, 1)
            self.head, self.between = nn.Linear(48 * 64, 4), between

    def forward(self, x):
        return self.head(self.between(x, self.conv(self.stem(x).relu())).flatten(1))


def test_a_clamp_through_a_view_that_acts_only_at_later_weights_is_trained(calls):
    def clamped(x, h):
        h.view(-1).clamp_(-1, 1)
        return h

    batch = training.Batch(random.uniform(random.key(0), (4, 3, 8, 8)), torch.arange(4))
    method = training.Method(training.adversarial(attacks.fgsm(attacks.l2(0.1))), optim.sgd(0.01))

    def trained(tuned):
        model = models.functional(Field(clamped))
        trainer = training.make_trainer(model, method, training.Execution(tuned=tuned))
        state = trainer.step(trainer.init(random.key(0)), batch)[0]
        state.params["conv.weight"].mul_(10)
        calls.clear()
        return trainer.step(state, batch)[0].params

    torch.testing.assert_close(trained(False), trained(True), rtol=1e-3, atol=1e-5)
    assert calls["weight_gradient"]


def test_a_function_on_a_branch_that_the_first_images_do_not_take_is_attacked(calls):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h.clone())
        backward = staticmethod(lambda ctx, grad: grad)

    x = random.uniform(random.key(0), (16, 3, 8, 8))
    x[:4] /= 4
    nets = [Field(lambda x, h: Same.apply(h) if x.mean() > 0.3 else h), Field(lambda x, h: h)]
    labels, threat = nets[0](x).argmax(1), attacks.linf(0.05)
    calls.clear()
    odd, plain = (evaluation.evaluate(net.eval(), x, labels, threat, "pgd") for net in nets)
    assert odd.robust_correct == plain.robust_correct < 8
    assert calls["input_gradient"]
