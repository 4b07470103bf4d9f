import pytest
import timm.optim
import timm.utils
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fnrobust import InputError, optim, tree

MASK = {"bias": False, "conv": True, "scalar": True, "zero": True}

# Ours, the reference, and the settings that both take.
PAIRS = {
    "sgd": (optim.sgd, torch.optim.SGD, {}),
    "momentum": (optim.sgd, torch.optim.SGD, {"momentum": 0.9}),
    "nesterov": (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (optim.adam, torch.optim.Adam, {}),
    "adam-no-momentum": (optim.adam, torch.optim.Adam, {"betas": (0.0, 0.9)}),
    "adamw": (optim.adamw, torch.optim.AdamW, {"betas": (0.9, 0.95)}),
    "radam": (optim.radam, torch.optim.RAdam, {}),
    "nadam": (optim.nadam, torch.optim.NAdam, {}),
    "rmsprop": (optim.rmsprop, torch.optim.RMSprop, {}),
    "rmsprop-momentum": (optim.rmsprop, torch.optim.RMSprop, {"momentum": 0.9, "alpha": 0.9}),
    "lamb": (optim.lamb, timm.optim.Lamb, {}),
    "lion": (optim.lion, timm.optim.Lion, {}),
    "adabelief": (
        optim.adabelief,
        lambda *a, **k: timm.optim.AdaBelief(*a, rectify=False, **k),
        {},
    ),
}
each_optimiser = pytest.mark.parametrize("name", PAIRS)


def weights(seed, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"conv": (4, 3, 2, 2), "bias": (4,), "scalar": (), "zero": (2, 3)}
    drawn = {k: torch.randn(s, generator=generator, dtype=dtype) for k, s in shapes.items()}
    drawn["conv"] = drawn["conv"].contiguous(memory_format=torch.channels_last)
    drawn["zero"] *= seed > 0
    return {k: t.to(device) for k, t in drawn.items()}


def build(name, lr, decay):
    return PAIRS[name][0](lr, weight_decay=decay, mask=MASK, **PAIRS[name][2])


def stepper(name):
    def step(params, state, grads, lr, decay):
        updates, state = build(name, lr, decay).update(grads, state, params)
        return tree.add(params, updates), state

    return step


@pytest.fixture
def float64_by_default():
    """torch.optim keeps its step counts and NAdam's product in the default type."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@each_optimiser
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("setting", [float, torch.tensor])
def test_optimisers_match_torch_and_timm(name, decay, setting, float64_by_default):
    params = weights(0)
    theirs = {k: nn.Parameter(t.clone()) for k, t in params.items()}
    groups = [{"params": [p], "weight_decay": decay * MASK[k]} for k, p in theirs.items()]
    reference = PAIRS[name][1](groups, lr=0.05, **PAIRS[name][2])
    state = build(name, 0.05, decay).init(params)
    for t in range(1, 10):
        grads = weights(t)
        params, state = stepper(name)(params, state, grads, setting(0.05), setting(decay))
        for k, p in theirs.items():
            p.grad = grads[k].clone()
        reference.step()
    assert_close(params, {k: p.detach() for k, p in theirs.items()}, rtol=1e-10, atol=1e-10)


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


@each_optimiser
def test_updates_are_pure_keep_layouts_and_read_nothing_on_the_host(name):
    params, grads = weights(0, torch.float32), weights(1, torch.float32)
    transform = optim.chain(
        optim.clip_by_norm(1), build(name, torch.tensor(0.1), torch.tensor(0.1))
    )
    _, state = transform.update(grads, transform.init(params), params)
    before = tree.map(torch.clone, (params, grads, state))
    with HostReads() as reads:
        updates, new = transform.update(grads, state, params)
    assert reads.count == 0
    assert_close(tree.leaves((params, grads, state)), tree.leaves(before), rtol=0, atol=0)
    assert updates["conv"].is_contiguous(memory_format=torch.channels_last)
    for old, leaf in zip(tree.leaves(transform.init(params)), tree.leaves(new), strict=True):
        assert (old.dtype, old.stride()) == (leaf.dtype, leaf.stride())
    addresses = [t.data_ptr() for t in tree.leaves((params, grads, state, updates, new))]
    assert len(set(addresses)) == len(addresses)


@each_optimiser
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_over_settings_matches_a_loop(name):
    members = [
        (weights(i), build(name, 0.1, 0.1).init(weights(i)), weights(9 + i), *torch.tensor(pair))
        for i, pair in enumerate([(0.1, 0.0), (0.02, 0.3)])
    ]
    together = tree.vmap(stepper(name))(*tree.stack(members))
    alone = tree.stack([stepper(name)(*member) for member in members])
    assert_close(tree.leaves(together), tree.leaves(alone))


@pytest.mark.slow
def test_everything_compiles_once_for_all_settings():
    def step(params, states, grads, lr, decay):
        clips = [optim.clip_by_norm(lr), optim.clip_by_value(lr), optim.clip_adaptive(lr)]
        grads, _ = optim.chain(*clips).update(grads, ((), (), ()), params)
        results = [stepper(k)(params, state, grads, lr, decay) for k, state in states.items()]
        return results, optim.ema(decay).update(params, grads)

    states = {name: build(name, 0.1, 0.1).init(weights(0)) for name in PAIRS}
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for stance, lr in (("default", 0.1), ("fail_on_recompile", 0.3)):
        args = weights(0), states, weights(1), torch.tensor(lr), torch.tensor(lr / 2)
        with torch.compiler.set_stance(stance):
            assert_close(tree.leaves(compiled(*args)), tree.leaves(step(*args)))


@pytest.mark.cuda
@each_optimiser
def test_a_captured_update_follows_its_settings(name):
    def run(params, state, grads, lr):
        grads, _ = optim.clip_by_norm(1.0).update(grads, (), params)
        new, state = stepper(name)(params, state, grads, lr, lr * 2)
        return new, state, optim.ema(lr).update(params, new)

    params, grads = weights(0, torch.float32), weights(1, torch.float32)
    host = params, build(name, 0.1, 0.1).init(params), grads, torch.tensor(0.1)
    device = tree.map(torch.Tensor.cuda, host)
    run(*device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(*device)
    device[-1].fill_(0.3)
    graph.replay()
    expected = run(*host[:-1], torch.tensor(0.3))
    assert_close(tree.leaves(result), tree.leaves(expected), check_device=False)


@pytest.mark.parametrize(
    ("clip", "mode"),
    [(optim.clip_by_norm, "norm"), (optim.clip_by_value, "value"), (optim.clip_adaptive, "agc")],
)
@given(limit=st.floats(0.01, 20), seed=st.integers(1, 99))
def test_clipping_matches_timm(clip, mode, limit, seed):
    params, grads = weights(0), weights(seed)
    theirs = {k: nn.Parameter(t.clone()) for k, t in params.items()}
    for k, p in theirs.items():
        p.grad = grads[k].clone()
    timm.utils.dispatch_clip_grad(list(theirs.values()), limit, mode)
    assert_close(clip(limit).update(grads, (), params)[0], {k: p.grad for k, p in theirs.items()})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.sgd(-1), "learning rate must be at least 0"),
        (lambda: optim.adamw(float("nan")), "learning rate"),
        (lambda: optim.sgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: optim.adam(0.1, betas=(0.9, 1.0)), "beta2 must be"),
        (lambda: optim.clip_by_norm(0), "limit must be above 0"),
        (lambda: optim.ema(1.5), "decay must be"),
        (lambda: optim.decay_mask({}, "rnak"), "Did you mean 'rank'"),
        (lambda: optim.decay_mask({}, "timm"), "needs the model"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def exempt(module, kind, **options):
    mask = optim.decay_mask(dict(module.named_parameters()), kind, module=module, **options)
    return {name for name, decayed in mask.items() if not decayed}


def test_the_timm_mask_matches_timm_also_inside_a_wrapper():
    vit = timm.models.VisionTransformer(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=1)
    groups = timm.optim.create_optimizer_v2(vit, "adamw", weight_decay=0.1).param_groups
    spared = {id(p) for group in groups if group["weight_decay"] == 0 for p in group["params"]}
    wrapped = nn.Sequential(vit)
    assert exempt(wrapped, "timm") == {k for k, p in wrapped.named_parameters() if id(p) in spared}
    assert exempt(wrapped, "timm") - exempt(wrapped, "rank") == {"0.cls_token", "0.pos_embed"}


def test_masks_by_name_rank_and_layer_type():
    module = nn.ModuleDict(
        {"fc": nn.Linear(2, 2), "bn1": nn.BatchNorm2d(2), "shortcut": nn.BatchNorm2d(2)}
    )
    norms = {"bn1.weight", "bn1.bias", "shortcut.weight", "shortcut.bias"}
    assert exempt(module, "none") == set()
    assert exempt(module, "batch-norm") == norms
    assert exempt(module, "rank") == norms | {"fc.bias"}
    assert exempt(module, "name") == norms - {"shortcut.weight"} | {"fc.bias"}
    assert exempt(module, "name", names=["fc."]) == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize("setting", [float, torch.tensor])
def test_ema_averages_floats_and_copies_integers(setting):
    old = {**weights(1), "half": torch.ones(2).half(), "count": torch.tensor(3)}
    new = {**weights(2), "half": torch.zeros(2).half(), "count": torch.tensor(8)}

    def after(decay):
        average = optim.ema(setting(decay))
        return average.update(average.init(old), new)

    assert_close(after(0.0), new, rtol=0, atol=0)
    assert_close(after(1.0), {**old, "count": new["count"]}, rtol=0, atol=0)
    expected = {k: 0.75 * old[k] + 0.25 * new[k] for k in old}
    assert_close(after(0.75), {**expected, "count": new["count"]})
    assert after(0.0)["count"].data_ptr() != new["count"].data_ptr()
