"""torch.compile as this library calls it, and the switches that decide float32's precision."""

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, backend: str = "inductor", *, dynamic: bool | None = False) -> F:
    """`function`, compiled, by default for fixed shapes, with a cache of its own.

    The compiler counts recompilations for each code object, and falls back to eager after
    eight. Without a new code object, all the models of a process would share that allowance.
    """

    def region(*args: Any) -> Any:
        return function(*args)

    code = region.__code__.replace()
    fresh = types.FunctionType(code, globals(), closure=region.__closure__)
    options = _options() if backend == "inductor" else None
    return torch.compile(fresh, dynamic=dynamic, backend=backend, options=options)  # type: ignore[return-value]


def cannot_compile(device: torch.device) -> str | None:
    """What inductor lacks to build code for `device`, with the remedy, or None if nothing.

    This only looks for the tools, so it is quick, and a build can still fail.
    """
    if cpp_compiler() is None:
        return "Compiling needs a C++ compiler. Install g++, or name another in the variable CXX."
    if python_headers() is None:
        return (
            "Compiling needs Python's headers, but there is no Python.h. Install them: on Debian "
            "and Ubuntu, the package is python3-dev."
        )
    return _triton_lacks(device) if device.type == "cuda" else None


def cpp_compiler() -> str | None:
    """The C++ compiler that inductor would call."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def python_headers() -> str | None:
    """The folder of Python.h. Inductor's CPU kernels and Triton's launchers both include it."""
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
    return next((each for each in folders if each and Path(each, "Python.h").is_file()), None)


def cpu_has_bfloat16() -> bool:
    """Whether the processor computes in bfloat16 itself, and does not emulate it."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _triton_lacks(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Compiling for a GPU needs Triton. Install the version that came with this torch."
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler. Install gcc, or name another in the variable CC."
    if (found := torch.cuda.get_device_properties(device)).major < 7:
        return (
            f"Compiling needs a GPU of compute capability 7.0 or more, but the {found.name} has "
            f"{found.major}.{found.minor}."
        )
    return None


def _options() -> dict[str, Any]:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    from ._rewrite import Rewrite

    CustomGraphPass.register(_SpellOutAlpha)  # Inheriting would import inductor with this module.
    return {
        # Every leaf's update reads the rate, and trying to fuse all such pairs takes minutes.
        "max_fusion_buffer_group_pairwise_attempts": 16,
        "post_grad_custom_pre_pass": _SpellOutAlpha(),
        "post_grad_custom_post_pass": Rewrite(),
    }


class _SpellOutAlpha:
    """Writes add(a, b, alpha=k) as a + k·b.

    Inductor fuses a matrix product and a sum into addmm without looking at alpha. The gradient of
    a linear layer is such a product, so its momentum would be 1.
    """

    def __call__(self, graph: Any) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            (a, b), alpha = node.args, node.kwargs.get("alpha", 1)
            if isinstance(alpha, int | float) and alpha != 1 and isinstance(b, torch.fx.Node):
                with graph.inserting_before(node):
                    scaled = graph.call_function(torch.ops.aten.mul.Tensor, (b, alpha))
                scaled.meta["val"] = b.meta["val"] * alpha
                node.args, node.kwargs = (a, scaled), {}

    def uuid(self) -> bytes:
        return Path(__file__).read_bytes()  # Part of the key of inductor's cache.


# Torch has an old switch for each group of operations, and newer ones for each backend. Reading
# an old one raises while the new ones disagree with it, and inductor and `cudnn.flags()` read
# them. Setting an old one also sets the new ones, so both kinds are saved, set and restored.


@contextmanager
def tf32_products(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in a GPU's matrix products. A CPU's stay in true float32."""
    backends: Any = torch.backends
    with _ieee(backends.cuda.matmul, backends.mkldnn.matmul):
        before = torch.get_float32_matmul_precision()  # It never disagrees with "ieee".
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        backends.mkldnn.matmul.fp32_precision = "ieee"
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)


@contextmanager
def ieee_float32() -> Iterator[None]:
    """Forbid the TF32 and bfloat16 arithmetic that can stand in for float32, on every device."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    with tf32_products(False), _ieee(cudnn, cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn):
        try:
            before = cudnn.allow_tf32
        except RuntimeError:  # It disagrees with "ieee".
            before = True
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        try:
            yield
        finally:
            cudnn.allow_tf32 = before


@contextmanager
def _ieee(*switches: Any) -> Iterator[None]:
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = "none"  # One that followed its backend's setting still does.
            if switch.fp32_precision != value:
                switch.fp32_precision = value
