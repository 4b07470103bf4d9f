import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from fnrobust import InputError, optim, tree
from fnrobust.models import functional
from fnrobust.optim.curvature import kfac as kfac_module

METHODS = {
    "kfac": optim.kfac,
    "kfac_sua": lambda module: optim.kfac(module, sua=True),
    "kfac_norm": lambda module: optim.kfac(module, constrain_norm=True),
    "ekfac": optim.ekfac,
    "ekfac_running": lambda module: optim.ekfac(module, running_average=True, alpha=0.75),
}
each_method = pytest.mark.parametrize("name", METHODS)


def loss_of(model, x, y):
    def loss_fn(params, tap):
        logits, buffers = model.apply(params, model.buffers, x, train=True, tap=tap)
        return F.cross_entropy(logits, y), buffers

    return loss_fn


def captured(module, x, y):
    model = functional(module)
    return optim.capture(loss_of(model, x, y), model.params)[2:]


def first_step(method, grads, captures):
    return method.apply(grads, method.refresh(method.init(grads), captures), captures)[0]


@each_method
def test_one_step_matches_trojanzoo(network, known, name):
    grads, captures = captured(network.module, network.x, network.y)
    answers, new = known("kfac"), first_step(METHODS[name](network.module), grads, captures)
    assert_close(grads, {k: answers[f"grad.{k}"] for k in grads}, rtol=1e-9, atol=1e-9)
    assert_close(new, {k: answers[f"{name}.{k}"] for k in grads}, rtol=1e-9, atol=1e-9)


def linear_terms(x, y, layer):
    """a, s and D of a softmax regression, in closed form."""
    a = F.pad(x, (0, 1), value=1)
    s = (layer(x).softmax(1) - F.one_hot(y, 3)).detach()
    return a, s, s.T @ a / len(x)


def as_matrix(grads):
    return torch.cat([grads["weight"], grads["bias"][:, None]], 1)


@pytest.fixture
def regression():
    torch.manual_seed(0)
    batches = [(3 * torch.randn(9, 4).double(), torch.randint(3, (9,))) for _ in range(2)]
    return nn.Linear(4, 3).double(), batches


def test_kfac_averages_its_factors_and_splits_the_damping_by_pi(regression):
    layer, batches = regression
    method = optim.kfac(layer, alpha=0.25, pi=True, damping=0.3)
    state, A, G = method.init(functional(layer).params), 0, 0
    for batch, weight in zip(batches, (0.75, 0.25), strict=True):
        grads, captures = captured(layer, *batch)
        state = method.refresh(state, captures)
        a, s, D = linear_terms(*batch, layer)
        A, G = A + weight * a.T @ a / 9, G + weight * s.T @ s / 9
    pi = (A.trace() / 5) / (G.trace() / 3)
    left = G + (0.3 / pi).sqrt() * torch.eye(3).double()
    right = A + (0.3 * pi).sqrt() * torch.eye(5).double()
    assert_close(as_matrix(method.apply(grads, state)[0]), left.inverse() @ D @ right.inverse())


def test_ekfac_remembers_its_running_average_between_refreshes(regression):
    layer, batches = regression
    method = optim.ekfac(layer, running_average=True, alpha=0.6)
    state = method.refresh(method.init(functional(layer).params), captured(layer, *batches[0])[1])
    a, s, _ = linear_terms(*batches[0], layer)
    (la, Ua), (lg, Ug) = torch.linalg.eigh(a.T @ a / 9), torch.linalg.eigh(s.T @ s / 9)
    S = lg.outer(la)
    for batch in batches:
        rotated = Ug.T @ linear_terms(*batch, layer)[2] @ Ua
        S = 0.6 * S + 0.4 * 9 * rotated**2
        new, state = method.apply(captured(layer, *batch)[0], state)
        assert_close(as_matrix(new), Ug @ (rotated / (S + 0.1)) @ Ua.T)


class Pooled(nn.Module):
    """One layer, called once for each way of viewing the input, with its output as logits."""

    def __init__(self, layer, views=(lambda x: x,)):
        super().__init__()
        self.layer, self.views = layer, views

    def forward(self, x):
        outputs = [self.layer(view(x)).tanh_().flatten(1) for view in self.views]
        return torch.cat(outputs, 1)


def conv(**options):
    return nn.Conv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3, **options})


AWKWARD = {
    "dilated": lambda: Pooled(conv(dilation=2, padding=1)),
    "stride that does not tile": lambda: Pooled(conv(stride=(3, 2), kernel_size=(2, 3), padding=1)),
    "grouped": lambda: Pooled(conv(groups=2, padding=1)),
    "depthwise": lambda: Pooled(conv(out_channels=4, groups=4, bias=False)),
    "reflected": lambda: Pooled(conv(padding=2, padding_mode="reflect")),
    "same": lambda: Pooled(conv(padding="same", kernel_size=(2, 4))),
    "pointwise": lambda: Pooled(conv(kernel_size=1, stride=2)),
    "called twice": lambda: Pooled(conv(), (lambda x: x, lambda x: x[..., :4, :5].flip(1))),
    "tokens": lambda: Pooled(nn.Linear(7, 3)),
}


@pytest.mark.parametrize("sua", [False, True])
@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_ekfac_on_awkward_layers_matches_per_example_autograd(kind, sua, monkeypatch):
    monkeypatch.setattr(kfac_module, "_CHUNK", 500)
    torch.manual_seed(0)
    module, x, y = AWKWARD[kind]().double(), torch.rand(5, 4, 6, 7).double(), torch.arange(5)
    if sua and module.layer.bias is not None:  # Under SUA a bias has no exact per-example form.
        module.layer.bias.requires_grad_(False)
    groups = getattr(module.layer, "groups", 1)

    def matrix(grads):
        weight = grads["layer.weight"].unflatten(0, (groups, -1))
        if sua and weight.ndim == 5:
            return weight.flatten(3).movedim(3, 0)
        parts = [grads[k].reshape(*weight.shape[:2], -1) for k in sorted(grads, reverse=True)]
        return torch.cat(parts, 2)

    method = optim.ekfac(module, sua=sua, damping=1e-3)
    grads, captures = captured(module, x, y)
    state = method.refresh(method.init(grads), captures)
    Ua, Ug = state["layer"].input_basis, state["layer"].output_basis
    each = [Ug.mT @ matrix(captured(module, x[[n]], y[[n]])[0]) @ Ua for n in range(5)]
    scaled = torch.stack(each).mean(0) / (torch.stack(each).square().mean(0) + 1e-3)
    assert_close(matrix(method.apply(grads, state, captures)[0]), Ug @ scaled @ Ua.mT)


def test_within_batch_sua_pads_the_bias_channel_like_the_others():
    torch.manual_seed(0)
    biased = Pooled(conv(padding=1, stride=2)).double()
    x, y = torch.rand(5, 4, 6, 7).double(), torch.arange(5)
    # The same function, with the bias as the centre of a kernel on a channel of ones.
    plain = Pooled(conv(in_channels=5, padding=1, stride=2, bias=False)).double()

    centre = F.pad(biased.layer.bias.view(6, 1, 1, 1), (1, 1, 1, 1))
    plain.layer.weight.data = torch.cat([biased.layer.weight, centre], 1).detach()
    grads, captures = captured(biased, x, y)
    new = first_step(optim.ekfac(biased, sua=True), grads, captures)
    column = grads["layer.bias"].view(6, 1, 1, 1).expand(6, 1, 3, 3)
    wide = {"layer.weight": torch.cat([grads["layer.weight"], column], 1)}
    _, captures = captured(plain, F.pad(x, (0, 0, 0, 0, 0, 1), value=1), y)
    expected = first_step(optim.ekfac(plain, sua=True), wide, captures)["layer.weight"]
    assert_close(new, {"layer.weight": expected[:, :4], "layer.bias": expected[:, 4, 1, 1]})


def test_repeated_calls_count_as_positions():
    torch.manual_seed(0)
    layer, x, y = nn.Linear(7, 3).double(), torch.rand(5, 2, 7).double(), torch.arange(5)
    modules = Pooled(layer), Pooled(layer, (lambda x: x[:, 0], lambda x: x[:, 1]))
    assert_close(*[first_step(optim.kfac(m), *captured(m, x, y)) for m in modules])


@each_method
def test_the_given_gradient_is_used_and_zero_stays_zero(network, name):
    grads, captures = captured(network.module, network.x, network.y)
    method = METHODS[name](network.module)
    assert_close(first_step(method, tree.zeros_like(grads), captures), tree.zeros_like(grads))
    negated = first_step(method, tree.scale(grads, -1), captures)
    assert_close(negated, tree.scale(first_step(method, grads, captures), -1))


@each_method
def test_an_overflow_is_no_refresh_and_gradients_pass_until_there_is_one(network, name):
    grads, captures = captured(network.module, network.x, network.y)
    overflowed = tree.scale(captures, torch.inf)
    method = METHODS[name](network.module)
    state = method.refresh(method.init(grads), overflowed)
    assert_close(method.apply(grads, state, captures)[0], grads, rtol=0, atol=0)
    state = method.refresh(state, captures)
    assert_close(tree.leaves(method.refresh(state, overflowed)), tree.leaves(state))


@each_method
def test_other_frozen_and_uncalled_layers_pass_through(name):
    torch.manual_seed(0)
    module = nn.Sequential(
        conv(), nn.BatchNorm2d(6), conv(in_channels=6), nn.Flatten(2),
        nn.TransformerEncoderLayer(4, 1, 8, dropout=0, batch_first=True), nn.Flatten(),
    ).to(memory_format=torch.channels_last)  # fmt: skip
    module[0].weight.requires_grad_(False)
    grads, captures = captured(module, torch.rand(5, 4, 6, 6), torch.arange(5))
    new = first_step(METHODS[name](module), grads, captures)
    changed = {k.rpartition(".")[0] for k in grads if not torch.equal(grads[k], new[k])}
    assert changed == {"2", "4.linear1", "4.linear2"}
    assert new["2.weight"].is_contiguous(memory_format=torch.channels_last)


def test_captures_of_parts_of_a_batch_join(network):
    module, x, y = network.module, network.x, network.y
    parts = [captured(module, x[part], y[part])[1] for part in (slice(3), slice(3, None))]
    joined = tree.map(lambda *each: torch.cat(each), *parts)
    assert_close(tree.leaves(joined), tree.leaves(captured(module, x, y)[1]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_mixed_precision_gives_unscaled_float32(network, known, name, device):
    module = network.module.float().to(device)
    model = functional(module)

    def loss_fn(params, tap):
        with torch.autocast(device, torch.float16):
            loss, aux = loss_of(model, network.x.float().to(device), network.y.to(device))(
                params, tap
            )
        return loss * 256, aux

    _, _, grads, captures = optim.capture(loss_fn, model.params, loss_scale=256.0)
    new = first_step(METHODS[name](module), tree.scale(grads, 1 / 256), captures)
    expected = {k: known("kfac")[f"{name}.{k}"].float().to(device) for k in new}
    assert tree.norm(tree.map(torch.sub, new, expected)) < 0.02 * tree.norm(expected)
    assert all(leaf.dtype == torch.float32 for leaf in new.values())


@pytest.mark.parametrize("name", ["kfac_norm", "ekfac", "ekfac_running"])
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.slow
def test_two_passes_are_the_same_eager_compiled_and_vmapped(network, name):
    model, method = functional(network.module), METHODS[name](network.module)

    def loss_fn(params, tap):
        first, aux = loss_of(model, network.x, network.y)(params, tap)
        return first + loss_of(model, 1 - network.x, network.y)(params, tap)[0], aux

    def step(params, state):
        _, _, grads, captures = optim.capture(loss_fn, params)
        return method.apply(grads, state, captures)

    def refreshed(params):
        return method.refresh(method.init(params), optim.capture(loss_fn, params)[3])

    members = [model.params, tree.scale(model.params, 0.5)]
    state = refreshed(model.params)
    before = tree.map(torch.clone, state)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")(model.params, state)
    assert_close(tree.leaves(compiled), tree.leaves(step(model.params, state)))
    assert_close(tree.leaves(state), tree.leaves(before), rtol=0, atol=0)
    together = tree.vmap(lambda params: step(params, refreshed(params))[0])(tree.stack(members))
    assert_close(together, tree.stack([step(params, refreshed(params))[0] for params in members]))


def test_layers_that_are_too_large_are_named_and_bad_settings_refused(network, caplog):
    method = optim.kfac(network.module, max_size=30)
    assert "not preconditioned" in caplog.text and "rows: 3." in caplog.text
    assert set(method.init(functional(network.module).params)) == {"0", "5"}
    with pytest.raises(InputError, match="no trainable linear or convolution layer"):
        optim.kfac(nn.BatchNorm2d(3))
    with pytest.raises(InputError, match="only with running_average"):
        optim.ekfac(network.module, alpha=0.5)
    with pytest.raises(InputError, match="damping must be above 0"):
        optim.kfac(network.module, damping=0)
