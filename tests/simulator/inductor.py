"""torch.compile on the simulated device, and building its Triton kernels for an H100.

Dynamo traces as it does for a real GPU. The traced graph then runs one operation at a time,
because Triton's kernels can be built without a device but cannot run.
"""

import copy
import re
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

_builds = []


@dataclass
class Program:
    """The code that inductor wrote for one graph, and the sizes of its kernels' binaries."""

    code: str
    binaries: list[int]

    @property
    def launches(self):
        """Triton's kernels, and calls of libraries such as cuDNN."""
        calls = r"triton_\w+\.run\(|^ +(\w+ = )?(extern_kernels|torch\.ops)\.\w+"
        return len(re.findall(calls, self.code, re.M))

    @property
    def host_work(self):
        """The lines that wait for the device or compute on the CPU."""
        return re.findall(r"^.*(?:\.item\(\)|cpp_fused|= empty_strided_cpu).*$", self.code, re.M)


@contextmanager
def building():
    """Also build what the block compiles for a GPU. Gives a list that fills with `Program`s."""
    _builds.append([])
    try:
        yield _builds[-1]
    finally:
        _builds.pop()


def compile(usual, model=None, *, backend="inductor", options=None, mode=None, **others):
    if backend == "inductor":
        return usual(model, backend=partial(_backend, options or {}), **others)
    return usual(model, backend=backend, options=options, mode=mode, **others)


def _backend(options, graph, inputs):
    if _builds:
        _builds[-1] += [Program(code, _binaries(code)) for code in _lower(graph, inputs, options)]
    return graph.forward


class _Written(BaseException):
    """Stops inductor before it loads its code on the device."""


def _lower(graph, inputs, options):
    """Inductor's code for the forward pass, and for the backward pass if there is one."""
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx
    from torch._inductor.graph import GraphLowering

    _target_an_h100()
    codes = []

    def write(lowering):
        codes.append(lowering.codegen()[0].value)
        raise _Written

    def inner(module, examples, **keywords):
        with suppress(_Written), mock.patch.object(GraphLowering, "compile_to_module", write):
            compile_fx.compile_fx_inner(module, examples, **keywords)
        return make_boxed_func(module.forward)

    # Padding is chosen by timing the device, and a cached graph would be loaded on it.
    settings = {**options, "shape_padding": False, "fx_graph_cache": False}
    autograd = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    with torch._inductor.config.patch(settings), torch._functorch.config.patch(autograd):
        compile_fx.compile_fx(copy.deepcopy(graph), inputs, inner_compile=inner)
    return codes


def _target_an_h100():
    import triton
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget

    target = partial(GPUTarget, "cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=target, get_current_device=torch.cuda.current_device)
    )
    triton_helpers.set_driver_to_gpu = lambda: None


def _binaries(code):
    import triton
    from torch._inductor.codecache import PyCodeCache

    sizes = []
    for name, text in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', dev", code, re.S):
        kernel = getattr(PyCodeCache.load(text), name)
        meta, first = kernel.triton_meta, kernel.configs[0]
        constants = {**meta["constants"], **first.kwargs}
        source = triton.compiler.ASTSource(
            kernel.fn, meta["signature"], constants, meta["configs"][0]
        )
        sizes.append(
            len(triton.compile(source, options={"num_warps": first.num_warps}).asm["cubin"])
        )
    return sizes
