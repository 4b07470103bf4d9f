from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from fnrobust import InputError, optim, random, tree
from fnrobust.models import functional
from fnrobust.optim import _gaussian, _weight_noise
from fnrobust.parallel import World
from fnrobust.torch_internals.tracing import replaceable

KEY = random.key(0)
METHODS = {
    "rwp": optim.rwp,
    "arwp": optim.arwp,
    "m-arwp": lambda size: optim.mixed_rwp(size, eta=1.0, same_batch=True),
    "sam": optim.sam,
    "adaptive-sam": lambda size: optim.sam(size, adaptive=True),
    "awp": optim.awp,
}


@replaceable
class Aux(NamedTuple):
    buffers: dict
    metrics: dict


def gradient_of(model):
    """A `grad_fn` whose buffers tell at which weights it was called."""

    def grad_fn(params, batch, local=False):
        def loss(at):
            return F.cross_entropy(model.apply(at, {}, batch[0], train=True)[0], batch[1]), None

        value, _, grads = tree.value_and_grad(loss, params)
        return grads, Aux(params, {"loss": value})

    return grad_fn


@pytest.fixture
def setup(network):
    model = functional(network.module)
    return gradient_of(model), model.params, (network.x, network.y)


@pytest.fixture
def draws_of_one(monkeypatch):
    monkeypatch.setattr(
        _weight_noise, "normal_like", lambda key, ts: [torch.ones_like(t) for t in ts]
    )


def test_arwp_matches_the_authors(setup, known, draws_of_one):
    grad_fn, params, batch = setup
    arwp, sgd = optim.arwp(0.02, eta=3, beta=0.9), optim.sgd(0.1, momentum=0.9, weight_decay=1e-3)
    noise, momentum, answers = arwp.init(params), sgd.init(params), known("arwp")
    for t in range(3):
        grads, noise, aux = arwp.apply(grad_fn, params, noise, batch, KEY)
        spread = tree.map(torch.sub, aux.buffers, params)
        updates, momentum = sgd.update(grads, momentum, params)
        params = tree.add(params, updates)
        for part, ours in {"std": spread, "grad": grads, "after": params}.items():
            theirs = {k: answers[f"{t}.{part}.{k}"].expand_as(v) for k, v in ours.items()}
            assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def test_mixed_arwp_takes_two_batches_and_feeds_f_from_the_perturbed_one(setup):
    grad_fn, params, (x, y) = setup
    first, second = (x[:4], y[:4]), (x[4:], y[4:])
    mixed, plain = optim.mixed_rwp(0.1, eta=2, mix=0.3), optim.arwp(0.1, eta=2)
    grads, state, aux = mixed.apply(grad_fn, params, mixed.init(params), (first, second), KEY)
    clean, clean_aux = grad_fn(params, first)
    noisy, expected, noisy_aux = plain.apply(grad_fn, params, plain.init(params), second, KEY)
    assert (mixed.batches, METHODS["m-arwp"](0.1).batches) == (2, 1)
    assert_close(grads, {k: 0.7 * clean[k] + 0.3 * noisy[k] for k in params})
    assert_close(state, expected)
    assert_close(aux.buffers, params, rtol=0, atol=0)
    assert aux.metrics == {**clean_aux.metrics, "perturbed_loss": noisy_aux.metrics["loss"]}


@pytest.mark.parametrize("name", ["sam", "adaptive-sam", "awp"])
def test_ascents_follow_their_formulas(setup, name):
    grad_fn, w, batch = setup
    g, _ = grad_fn(w, batch)
    if name == "awp":
        moved = {k: w[k] + (w[k].ndim > 1) * 0.2 * w[k].norm() * g[k] / g[k].norm() for k in w}
    else:
        t = w if name == "adaptive-sam" else dict.fromkeys(w, 1)
        norm = torch.cat([(t[k] * g[k]).flatten() for k in w]).norm()
        moved = {k: w[k] + 0.2 * t[k] ** 2 * g[k] / norm for k in w}
    grads, _, aux = METHODS[name](0.2).apply(grad_fn, w, (), batch, KEY)
    assert_close(grads, grad_fn(moved, batch)[0])
    assert_close(aux.buffers, moved if name == "awp" else w)


@pytest.mark.parametrize("name", ["sam", "adaptive-sam", "awp"])
def test_an_overflow_in_the_first_pass_leaves_the_loss_finite(setup, name):
    grad_fn, params, batch = setup

    def overflowing(at, batch):
        grads, aux = grad_fn(at, batch)
        return tree.scale(grads, torch.inf), aux

    grads, _, aux = METHODS[name](0.1).apply(overflowing, params, (), batch, KEY)
    assert tree.all_finite(aux.metrics) and not tree.all_finite(grads)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_pure_and_the_same_compiled_and_vmapped(setup, name):
    grad_fn, params, batch = setup

    def run(params, state, size, key):
        return METHODS[name](size).apply(grad_fn, params, state, batch, key)

    state = tree.map(lambda f: f + 0.5, METHODS[name](0.1).init(params))
    members = [(params, state, torch.tensor(0.1 * i), random.key(i)) for i in range(3)]
    before, generator = tree.map(torch.clone, members), torch.get_rng_state()
    alone = [run(*member) for member in members]
    assert_close(tree.leaves(members), tree.leaves(before), rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state())
    assert_close(tree.leaves(run(*members[1])), tree.leaves(alone[1]), rtol=0, atol=0)
    assert_close(alone[0][0], grad_fn(params, batch)[0])
    assert not torch.allclose(alone[1][0]["0.weight"], alone[0][0]["0.weight"])
    together = tree.vmap(run)(*tree.stack(members))
    assert_close(tree.leaves(together), tree.leaves(tree.stack(alone)), rtol=1e-5, atol=1e-6)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")(*members[1])
    assert_close(tree.leaves(compiled), tree.leaves(alone[1]), rtol=1e-5, atol=1e-6)


def moved_by_noise(params, key):
    def where(at, batch):
        return at, None

    arwp = optim.arwp(0.1)
    return arwp.apply(where, params, arwp.init(params), None, key)[0]


def mixed_shapes():
    conv = nn.Conv2d(128, 200, 3).weight.detach().contiguous(memory_format=torch.channels_last)
    return {"conv": conv, "scalar": torch.tensor(2.0), "token": torch.ones(1, 3, 7)}


def test_noise_keeps_layouts_does_not_depend_on_them_and_takes_scalars():
    params = mixed_shapes()
    moved = moved_by_noise(params, KEY)
    assert moved["conv"].is_contiguous(memory_format=torch.channels_last)
    assert moved["scalar"].shape == () and moved["scalar"] != 2
    assert_close(moved, moved_by_noise(tree.map(torch.Tensor.contiguous, params), KEY))
    assert_close(tree.vmap(moved_by_noise)(*tree.stack([(params, KEY)])), tree.stack([moved]))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inductor_draws_the_same_noise(device):
    params = mixed_shapes()
    there = tree.map(lambda t: t.to(device), (params, KEY))
    for run in (moved_by_noise, torch.compile(moved_by_noise, fullgraph=True)):
        assert_close(run(*there), moved_by_noise(params, KEY), check_device=False)


def test_draws_are_independent_standard_normals():
    a, b = _gaussian.normal_like(KEY, [torch.empty(200_000)] * 2)
    (other,) = _gaussian.normal_like(random.key(1), [a])
    quantiles = (torch.arange(len(a)) + 0.5) / len(a)
    assert (torch.special.ndtr(a.sort().values) - quantiles).abs().max() < 0.005
    # The autocorrelation at every lag, of the draws and of their squares.
    for values in (torch.cat([a, b, other]), (torch.cat([a, b, other]).square() - 1) / 2**0.5):
        correlation = torch.fft.irfft(torch.fft.rfft(values).abs().square()) / len(values)
        assert correlation[0] == pytest.approx(1, abs=0.02)
        assert correlation[1:].abs().max() < 0.01


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.arwp(-0.1), "sigma must be at least 0"),
        (lambda: optim.mixed_rwp(mix=2), "mix must be"),
        (lambda: optim.mixed_rwp(world=World(0, 3)), "even number of processes, but has 3"),
        (lambda: optim.mixed_rwp(world=World(0, 2), same_batch=True), "same_batch"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_the_two_phases_follow_the_formula():
    params = {"w": torch.tensor([[3.0, 4.0], [0.0, 1.0]]), "b": torch.tensor([0.6, 0.8])}
    grads = {"w": torch.tensor([[1.0, 1.0], [2.0, 2.0]]), "b": torch.tensor([0.0, 3.0])}
    noise = optim.weight_noise(0.1, eta=3.0, beta=0.5)
    first = noise.init(params)
    second = noise.update(grads, noise.update(grads, first))
    assert_close(second, {"w": torch.tensor([[3.0], [12.0]]), "b": torch.tensor([0.0, 13.5])})
    before, after = (
        tree.map(torch.sub, noise.perturb(params, state, KEY), params) for state in (first, second)
    )
    assert_close(after, tree.map(lambda n, f: n / (1 + 3 * f).sqrt(), before, second))
    assert all(leaf.all() for leaf in before.values())
