"""The kernels for transformers and ConvNeXts, against float64 and on each processor's build."""

from functools import partial

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fnrobust import random, tree
from fnrobust.errors import InputError
from fnrobust.speed import quick
from fnrobust.speed.check import contrast
from fnrobust.speed.quick.blocks import attention, depthwise, gelu, int8, mode, product
from fnrobust.speed.quick.kernels import library
from fnrobust.speed.quick.layers.weight_cache import WeightCache

pytestmark = pytest.mark.skipif(not mode.are_built(), reason="needs AVX2 and a C++ compiler")

quickly = settings(max_examples=20, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)


@pytest.fixture(
    scope="module",
    params=["AVX-512 VNNI", pytest.param("AVX-512", marks=pytest.mark.slow), "AVX2"],
)
def variant(request):
    names = list(library.VARIANTS)
    if names.index(request.param) < names.index(library.variant()):
        pytest.skip("the processor lacks these instructions")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "variant", lambda: request.param)
        library.library.cache_clear()
        yield request.param
    library.library.cache_clear()


def awkward(seed, *shape):
    """Normal values, with an outlier in a hundred and about one row in five all zeros."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    values *= 1 + 30 * (torch.rand(shape, generator=generator) < 0.01)
    return values * (torch.rand(*shape[:-1], 1, generator=generator) > 0.2)


def assert_like_float64(ours, torchs, *inputs, tolerance=1e-5):
    """The output and each gradient, and the output's strides."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    output, expected = ours(*inputs), torchs(*wide)
    grad = awkward(7, *output.shape)
    found = output, *torch.autograd.grad(output, inputs, grad)
    truth = expected, *torch.autograd.grad(expected, wide, grad.double())
    for value, true in zip(found, truth, strict=True):
        bound = tolerance * max(float(true.detach().abs().max()), 1)
        torch.testing.assert_close(value.double(), true, rtol=0, atol=bound)
    strides = zip(output.shape, output.stride(), torchs(*inputs).stride(), strict=True)
    assert all(mine == theirs for size, mine, theirs in strides if size > 1)


@quickly
@given(seeds, st.integers(1, 420), st.integers(32, 800), st.integers(32, 420), st.booleans())
def test_linear_matches_float64(variant, seed, rows, inputs, outputs, transposed):
    x = awkward(seed, 1, inputs, rows).mT if transposed else awkward(seed, 1, rows, inputs)
    weight, bias = awkward(seed + 1, outputs, inputs), awkward(seed + 2, outputs)
    assert_like_float64(product.linear, F.linear, x, weight, bias)


@quickly
@given(seeds, st.integers(1, 110), st.integers(32, 300), st.integers(32, 200), st.integers(-20, 9))
def test_int8_errs_by_no_more_than_its_rounding(variant, seed, rows, inputs, outputs, exponent):
    x = (awkward(seed, 1, rows, inputs) * 10.0**exponent).requires_grad_()
    weight, grad = awkward(seed + 1, outputs, inputs), awkward(seed + 2, 1, rows, outputs)
    y = int8.linear(WeightCache(), x, weight)
    (dx,) = torch.autograd.grad(y, x, grad)
    levels = 127 if variant == "AVX-512 VNNI" else 63
    for found, a, b in ((y.detach(), x.detach(), weight.T), (dx, grad, weight)):
        a, b = a.double(), b.double()
        a_step = (a.amax(-1, True).clamp(min=0) - a.amin(-1, True).clamp(max=0)) / 255
        b_step = b.abs().amax(0) / levels
        error = (found - a @ b).abs()
        # Each factor is off by half a step at most, and such errors add up as a random walk.
        worst = a_step / 2 * (b.abs() + b_step / 2).sum(0) + a.abs().sum(-1, True) * b_step / 2
        usual = a_step * b.norm(dim=0) + a.norm(dim=-1, keepdim=True) * b_step
        assert (error <= 1.001 * worst).all()
        # Each entry counts alike, or one outlier would decide. Uniform rounding gives 0.29 at most.
        assert (error / usual).nan_to_num(0.0).square().mean().sqrt() <= 0.4


def test_int8_is_exact_on_its_grid_even_where_sums_are_largest(variant):
    x = torch.full((1, 7, 64), 255.0)
    weight, bias = torch.ones(40, 64), torch.arange(40.0)
    weight[::2] = -1
    found = int8.linear(WeightCache(), x, weight, bias)
    torch.testing.assert_close(found, F.linear(x, weight, bias), rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_hides_no_value_that_is_not_finite(variant, value):
    x, weight = awkward(0, 1, 5, 40), awkward(1, 33, 40)
    x[0, 2, 39] = weight[32, 1] = value
    spoilt = ~int8.linear(WeightCache(), x, weight).isfinite()
    assert torch.equal(spoilt, ~F.linear(x, weight).isfinite())


@quickly
@given(seeds, st.integers(1, 9), st.integers(1, 70), st.booleans())
def test_gelu_matches_float64(variant, seed, rows, channels, channels_last):
    x = awkward(seed, 2, rows, 3, channels) * 2
    x = x.permute(0, 3, 1, 2) if channels_last else x
    assert_like_float64(gelu.gelu, F.gelu, x, tolerance=5e-7)


@quickly
@given(
    seeds, st.integers(2, 40), st.integers(2, 17), st.integers(1, 17), st.sampled_from([3, 5, 7])
)
def test_depthwise_matches_float64(variant, seed, channels, height, width, side):
    x = awkward(seed, 2, height, width, channels).permute(0, 3, 1, 2)
    weight, bias = awkward(seed + 1, channels, 1, side, side), awkward(seed + 2, channels)
    how = {"padding": side // 2, "groups": channels}
    assert_like_float64(partial(depthwise.conv2d, **how), partial(F.conv2d, **how), x, weight, bias)


@quickly
@given(seeds, st.integers(2, 70), st.integers(2, 70), st.integers(2, 70), st.booleans())
def test_attention_matches_float64(variant, seed, queries, keys, features, by_channel):
    def heads(number, tokens):
        if by_channel:  # As in XCiT.
            return awkward(seed + number, 2, features, 3, tokens).permute(0, 2, 3, 1)
        return awkward(seed + number, 2, tokens, 3, features).transpose(1, 2)

    ours, torchs = attention.scaled_dot_product_attention, F.scaled_dot_product_attention
    assert_like_float64(
        ours, torchs, heads(0, queries), heads(1, keys), heads(2, keys), tolerance=1e-4
    )


def test_an_image_gives_the_same_bits_in_any_batch_and_on_any_threads(variant):
    x, weight, threads = awkward(0, 5, 23, 400), awkward(1, 200, 400), torch.get_num_threads()
    for linear in (product.linear, partial(int8.linear, WeightCache())):
        alone = linear(x[3:4], weight)
        try:
            torch.set_num_threads(3)
            assert torch.equal(linear(x, weight)[3:4], alone)
        finally:
            torch.set_num_threads(threads)


MODELS = {
    "vit_tiny_patch16_224": {"img_size": 32, "patch_size": 4, "depth": 1},
    "convnext_tiny": {"depths": (2, 1, 1, 1), "dims": (128, 64, 64, 64), "ls_init_value": 0.5},
    "xcit_nano_12_p8_224": {"depth": 3},
}
X = random.uniform(random.key(0), (2, 3, 32, 32))


def network(name):
    with random.forked(random.key(0)):
        return timm.create_model(name, num_classes=5, **MODELS[name]).eval()


def input_gradient(model):
    return tree.value_and_grad(lambda x: (contrast(model(x)), ()), X)[2]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_gradient_exactly_in_float32_and_nearly_in_int8(name):
    module = network(name)
    expected = input_gradient(module)
    errors = [
        (input_gradient(quick.for_attacks(module, X, int8=int8)) - expected).norm()
        / expected.norm()
        for int8 in (False, True)
    ]
    assert 0 < errors[0] < 1e-4 < errors[1] < 0.1


@pytest.mark.parametrize("name", MODELS)
def test_second_and_batched_derivatives_are_torchs(name):
    module = network(name)

    def derivatives(form):
        x = X.clone().requires_grad_()
        logits = form(module, x)
        two = torch.stack([logits, logits.sin()]).detach()
        (batched,) = torch.autograd.grad(logits, x, two, retain_graph=True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(contrast(logits), x, create_graph=True)
        weights = [each for each in module.parameters() if each.ndim > 1]
        second = torch.autograd.grad(grad.square().sum(), weights, materialize_grads=True)
        return batched, torch.cat([each.flatten() for each in second])

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = derivatives(quick.PLAIN)
    for found, true in zip(derivatives(quick.Form(True, blocks=True)), expected, strict=True):
        assert (found - true).norm() < 1e-3 * true.norm()


def test_a_weight_that_is_made_from_the_image_keeps_its_gradient_in_int8():
    def model(x):
        tokens = x.view(2, 48, 64)
        return F.linear(tokens, tokens[0].sin()).mean(1)

    form = quick.Form(True, blocks=True).fixed(int8=True)
    torch.testing.assert_close(input_gradient(partial(form, model)), input_gradient(model))


def test_without_a_compiler_a_model_runs_and_int8_is_refused(monkeypatch):
    monkeypatch.setattr(library, "library", lambda sources: None)
    module = network("vit_tiny_patch16_224")
    torch.testing.assert_close(quick.for_attacks(module, X)(X), module(X))
    with pytest.raises(InputError, match="compiler"):
        quick.for_attacks(module, X, int8=True)
