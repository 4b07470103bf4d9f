"""The C++ kernels against torch in float64, and how they are built and cached."""

import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fnrobust import tree
from fnrobust.speed.quick.kernels import _allocator, library
from fnrobust.speed.quick.kernels.layout import channels_last, is_channels_last
from fnrobust.speed.quick.kernels.winograd import conv3x3
from fnrobust.speed.quick.layers.normalization import Normalization, batch_statistics

pytestmark = pytest.mark.skipif(not library.cpp_compiler(), reason="needs a C++ compiler")

CHANNELS = st.integers(1, 40) | st.sampled_from([48, 64, 65, 96, 131])
SHAPES = st.tuples(
    st.integers(1, 5), CHANNELS, CHANNELS, st.integers(1, 19), st.integers(1, 19), st.integers(1, 2)
)
# Few weights and many tiles, the reverse, and more tiles than one span of the weights' gradient.
LARGE = [(9, 24, 40, 32, 32, 1), (3, 320, 272, 4, 4, 1), (7, 20, 36, 50, 47, 2)]


def drawn(n, inputs, outputs, h, w, stride, *lead):
    """An image, weights, a bias, a residual and an output's gradient."""
    generator, y = torch.Generator().manual_seed(0), (n, outputs, -(-h // stride), -(-w // stride))
    shapes = (n, inputs, h, w), (outputs, inputs, 3, 3), (outputs,), y, y
    return [torch.randn((*lead, *shape), generator=generator) for shape in shapes]


def response(convolve, stride, x, weight, bias, residual, grad):
    def weighted(at):
        y = convolve(at[0], at[1], stride, at[2], at[3])
        return (y * grad).sum(), y

    _, y, grads = tree.value_and_grad(weighted, [x, weight, bias, residual])
    return [y, *grads]


def exact(stride, tensors):
    def convolve(x, weight, stride, bias, residual):
        return F.conv2d(x, weight, bias, stride, 1) + residual

    return response(convolve, stride, *(t.double() for t in tensors))


def assert_near(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max().clamp(min=1)


def check(shape):
    tensors = drawn(*shape)
    assert_near(response(conv3x3, shape[-1], *tensors), exact(shape[-1], tensors))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SHAPES)
def test_the_convolution_and_its_gradients_match_float64(shape):
    check(shape)


@pytest.mark.parametrize("shape", LARGE)
def test_large_layers_match_float64(shape):
    check(shape)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(SHAPES, st.booleans())
def test_vmap_matches_float64(shape, shared_weights):
    stride, tensors = shape[-1], drawn(*shape, 3)
    axes = (0, None if shared_weights else 0, 0, 0, 0)
    tensors[1] = tensors[1][0] if shared_weights else tensors[1]
    found = torch.func.vmap(lambda *each: response(conv3x3, stride, *each), axes)(*tensors)
    for i in range(3):
        own = [t if axis is None else t[i] for t, axis in zip(tensors, axes, strict=True)]
        assert_near([t[i] for t in found], exact(stride, own))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@settings(max_examples=4, deadline=None, derandomize=True)
@given(SHAPES)
def test_compiled_matches_float64(backend, shape):
    torch.compiler.reset()
    stride, tensors = shape[-1], drawn(*shape)
    compiled = torch.compile(response, fullgraph=True, backend=backend, dynamic=False)
    assert_near(compiled(conv3x3, stride, *tensors), exact(stride, tensors))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_operator_passes_torchs_own_checks(stride):
    x, weight, bias, residual, _ = (t.requires_grad_() for t in drawn(2, 5, 7, 6, 9, stride))
    torch.library.opcheck(
        torch.ops.fnrobust.conv3x3.default, (x, weight, stride, bias, residual, True)
    )


def test_the_fused_relu_gates_the_output_and_the_gradient_and_passes_nan():
    x, weight, bias, residual, grad = drawn(2, 9, 20, 7, 7, 1)
    y = conv3x3(x.requires_grad_(), weight, 1, bias, residual, True)
    plain = F.conv2d(x, weight, bias, 1, 1) + residual
    assert_near([y], [plain.relu()])
    assert_near(torch.autograd.grad(y, x, grad), torch.autograd.grad(plain, x, grad * (y > 0)))
    assert conv3x3(x * torch.nan, weight, relu=True).isnan().all()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("spoiled", [0, 4], ids=["image", "gradient"])
def test_what_is_not_finite_reaches_only_its_true_neighbours(stride, value, spoiled):
    tensors = drawn(2, 9, 20, 7, 7, stride)
    tensors[spoiled][1, 8, 0, 0] = value

    def plain(x, weight, stride, bias, residual):
        return F.conv2d(x, weight, bias, stride, 1) + residual

    found, expected = (response(each, stride, *tensors) for each in (conv3x3, plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 2), min_size=4, max_size=4), st.permutations(range(4)))
def test_a_layout_is_read_as_torch_reads_it(shape, order):
    x = torch.empty(shape).permute(order)
    assert is_channels_last(x) == torch.ops.aten.is_strides_like_format(x, torch.channels_last)


def test_second_derivatives_match_torch():
    x, weight, *_ = (t.requires_grad_() for t in drawn(2, 9, 20, 7, 7, 1))

    def penalty(y):
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, weight])

    assert_near(penalty(conv3x3(x, weight)), penalty(F.conv2d(x, weight, padding=1)))


@pytest.mark.parametrize("shape", LARGE)
def test_bits_depend_neither_on_the_threads_nor_on_the_batch(shape):
    tensors, before, found = drawn(*shape), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(response(conv3x3, shape[-1], *tensors)[:3])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))
    x, weight, bias, residual, _ = tensors
    assert torch.equal(conv3x3(x[1:2], weight, shape[-1], bias, residual[1:2]), found[0][0][1:2])


@pytest.mark.parametrize("spoil", [lambda w: w.double(), lambda w: w[:, 1:], lambda w: w[..., :2]])
def test_what_the_kernel_would_misread_is_refused(spoil):
    x, weight, *_ = drawn(1, 4, 4, 5, 5, 1)
    with pytest.raises(RuntimeError, match=r"float32|shapes"):
        conv3x3(x, spoil(weight))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(SHAPES, st.booleans(), st.sampled_from([None, "relu", "silu"]), st.booleans(), st.booleans())
def test_batch_norm_matches_float64(shape, train, activation, pooled, affine):
    height, width = (side + side % 2 * pooled for side in shape[3:5])
    x, _, _, _, _ = drawn(shape[0] + 3, shape[1], 1, height, width, 1)
    x = channels_last(2 * x + 30)
    wave = torch.arange(4.0 * shape[1]).sin().view(4, -1)
    running = [30 + wave[0], 2 + wave[1]]
    inputs = [x, 1 + wave[2] / 2, wave[3].clone()] if affine else [x, None, None]
    doubled, moved = tree.map(torch.Tensor.double, (inputs, running))
    leaves = [t.requires_grad_() for t in tree.leaves(doubled)]

    statistics = batch_statistics(x, *running, 0.1) if train else running
    layer = Normalization(*inputs, *statistics, 1e-5, train, activation, pooled)
    y = layer.compute()
    truth = F.batch_norm(doubled[0], *moved, *doubled[1:], train, 0.1, 1e-5)
    if activation == "relu":  # Rounding decides the side of the kink.
        truth = truth * (layer._replace(activation=None, pooled=False).compute() > 0)
    truth = F.silu(truth) if activation == "silu" else truth
    truth = F.avg_pool2d(truth, 2) if pooled else truth
    assert_near([y, *running], [truth, *moved])
    grad = x.detach().flip(0).cos()[..., : y.shape[2], : y.shape[3]]
    names = ["x", "weight", "bias"] if affine else ["x"]
    found = layer.gradients(grad, None, set(names))
    expected = torch.autograd.grad(truth, leaves, grad.double())
    assert_near([found[name] for name in names], expected, 3e-4)


def test_silu_is_as_exact_as_float32_and_passes_on_what_is_no_number():
    ends = torch.tensor([-torch.inf, -3e38, -1e4, 1e4, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 19994), ends]).view(-1, 1, 1, 10).permute(0, 3, 1, 2)
    plain = None, None, torch.zeros(10), torch.ones(10), 0.0, False
    layer = Normalization(x, *plain, "silu")
    y, truth = layer.compute(), F.silu(x.requires_grad_().double())
    torch.testing.assert_close(y.double(), truth, rtol=6e-7, atol=1e-29, equal_nan=True)
    slope = layer.gradients(torch.ones_like(y), None, {"x"})["x"]
    (expected,) = torch.autograd.grad(truth.sum(), x)
    torch.testing.assert_close(slope, expected, rtol=0, atol=3e-6, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", library.VARIANTS)
def test_each_variant_is_right(name, monkeypatch):
    """A processor that lacks a variant's instructions runs its tiling on narrower vectors."""
    names, compiler = list(library.VARIANTS), library.cpp_compiler()
    flags = library.VARIANTS[name]
    if names.index(name) < names.index(library.variant()):
        flags = flags[:1]
    built = library.load(compiler, flags)
    monkeypatch.setattr(library, "library", lambda sources: built)
    for shape in [*LARGE, (2, 3, 17, 9, 5, 1), (1, 67, 3, 11, 6, 2), (5, 33, 49, 3, 3, 1)]:
        check(shape)
    test_batch_norm_matches_float64()


@pytest.mark.slow
def test_processes_build_at_once_and_a_damaged_or_unwritable_cache_is_bypassed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = (
        "import torch; from fnrobust.speed.quick.kernels.winograd import conv3x3;"
        "assert abs(conv3x3(torch.ones(1, 2, 3, 3), torch.ones(1, 2, 3, 3)).max() - 18) < 1e-4"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    files = list((tmp_path / "fnrobust" / "kernels").iterdir())
    assert files and all(path.suffix == ".so" for path in files)

    for path in files:
        path.write_bytes(path.read_bytes()[:5000])
    subprocess.run([sys.executable, "-c", code], check=True)
    assert max(path.stat().st_size for path in files[0].parent.iterdir()) > 5000

    monkeypatch.setenv("XDG_CACHE_HOME", str(files[0]))
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("compiler", "warnings"), [("no-such-compiler", 0), ("false", 1)])
def test_without_a_working_compiler_there_are_no_kernels(compiler, warnings, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    assert library.library.__wrapped__(library.CONVOLUTIONS) is None
    assert caplog.text.count("could not be built") == warnings


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("setting", "kept"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "0"}, False)]
)
def test_freed_memory_is_kept_unless_the_user_has_tuned_malloc(setting, kept):
    code = f"""
import resource, runpy
runpy.run_path({_allocator.__file__!r})["keep_freed_memory"]()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(12)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    faults = int(subprocess.check_output([sys.executable, "-S", "-c", code], env=setting))
    assert (faults < 24) == kept  # Even in huge pages, 96 MB take 48.
