"""The checks, in the order in which they run, each with its remedy."""

import subprocess
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import attacks, evaluation, parallel, random
from ...errors import RunError
from ...parallel import World
from ...runs.launch import spread
from ...speed import quick
from ...speed.compile import cannot_compile, cpp_compiler, ieee_float32, python_headers
from ._workload import Steps, plain_change, residual_network, small_network, speedup

_ROUNDING = 1e-3  # Of the size of an update. Float32 gives about 1e-5, and TF32 would give more.
_COARSE = 0.1  # For 16 bits, and for ReLU, where rounding moves a few units across the kink.
_PEER_SECONDS = 60


class Finding(NamedTuple):
    """What a check that passed has seen. One that fails raises."""

    detail: str
    speedup: float | None = None


class Row(NamedTuple):
    """A check.

    Attributes:
        devices: The kinds of device that it applies to.
        needs: Checks that must not have failed.
    """

    run: Callable[[torch.device], Finding]
    remedy: str
    devices: Collection[str] = ("cpu", "cuda")
    needs: Collection[str] = ()


def _compilers(device: torch.device) -> Finding:
    if lack := cannot_compile(device):
        raise RunError(lack)
    compiler = str(cpp_compiler())
    command = [compiler, "-fsyntax-only", "-std=c++17", f"-I{python_headers()}", "-xc++", "-"]
    program = "#include <Python.h>\n#include <vector>\n"
    built = subprocess.run(command, input=program, capture_output=True, text=True, timeout=60)
    if built.returncode:
        raise RunError(f"{compiler} cannot compile a program of two lines. {built.stderr}")
    triton = " Triton and a C compiler are there." if device.type == "cuda" else ""
    return Finding(f"{compiler} compiles against Python's headers.{triton}")


def _eager_step(device: torch.device) -> Finding:
    module, devices = small_network(), [device]
    if device.type == "cuda":
        devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    expected = plain_change(module)
    error = max(
        _compare(f"On {each}, the", Steps(module, World(device=each)).change, expected, _ROUNDING)
        for each in devices
    )
    names = ", ".join(map(str, devices))
    return Finding(f"On {names} it is within {error:.0e} of plain PyTorch on the CPU.")


def _against_eager(device: torch.device, tolerance: float = _ROUNDING, **execution: Any) -> Finding:
    module, world = small_network(), World(device=device)
    usual, other = Steps(module, world), Steps(module, world, **execution)
    error = _compare("The", other.change, usual.change, tolerance)
    return Finding(f"It is within {error:.0e} of the eager step.", speedup(other, usual))


def _tuned_step(device: torch.device) -> Finding:
    if (kernels := quick.describe()) is None:
        raise RunError("The tuned convolution could not be built. It needs a compiler with OpenMP.")
    module, world = residual_network(), World(device=device)
    usual, tuned = Steps(module, world), Steps(module, world, tuned=True)
    if tuned.trainer.tuning(tuned.batch) is None:
        raise RunError("The tuned convolution was built, but it disagrees with torch's own.")
    error = _compare("The", tuned.change, usual.change, _COARSE)
    detail = f"With {kernels}, PreActResNet-18 is within {error:.0e} of the eager step."
    return Finding(detail, speedup(tuned, usual))


def _mixed_precision(device: torch.device) -> Finding:
    modern = torch.cuda.is_bf16_supported(including_emulation=False)
    precision = "bfloat16" if modern else "float16"
    found = _against_eager(device, tolerance=_COARSE, precision=precision)
    return found._replace(detail=found.detail.replace("It is", f"In {precision} it is"))


def _attack(device: torch.device) -> Finding:
    """A linear model of two classes falls to Linf exactly where its margin is below ε‖w‖₁."""
    count, (pixels, weights) = 64, random.split(random.key(2))
    x = 0.25 + random.uniform(pixels, (count, 3, 8, 8)) / 2  # The box is out of reach.
    w = random.normal(weights, (x[0].numel(),))
    margins = (x.flatten(1).double() - 0.5) @ w.double()
    radii = margins.abs() / w.abs().sum()
    eps = float(radii.sort().values[count // 2 - 1 : count // 2 + 1].mean())
    with random.forked(weights):
        linear = nn.Linear(len(w), 2).requires_grad_(False)
    linear.weight.copy_(torch.stack([torch.zeros_like(w), w]))
    linear.bias.copy_(linear.weight.sum(1) / -2)
    model, y = nn.Sequential(nn.Flatten(), linear).to(device), (margins > 0).long()
    result = evaluation.evaluate(model, x, y, attacks.linf(eps), ["apgd-ce"], compile=False)
    withstood = result.broken_by != 0  # Later stages would make up for a fault in the gradients.
    if wrong := int((withstood != (radii > eps)).sum()):
        raise RunError(f"APGD gave the wrong verdict for {wrong} of {count} images.")
    return Finding(f"APGD gives the exact verdict for all {count} images of a linear model.")


def _two_processes(device: torch.device) -> Finding:
    kind = "cuda" if device.type == "cuda" and torch.cuda.device_count() > 1 else "cpu"
    shared = spread(_one_of_two, {"kind": kind}, 2, kind)
    error = _compare("Their", shared, Steps(small_network(), World()).change, _ROUNDING)
    link = "two GPUs, over NCCL," if kind == "cuda" else "two CPU processes, over gloo,"
    return Finding(f"The step of {link} is within {error:.0e} of that of one process.")


def _one_of_two(kind: str) -> Tensor:
    with parallel.join(kind, timeout=_PEER_SECONDS) as world, ieee_float32():
        return Steps(small_network(), world, batch_norm="sync").change


def _compare(whose: str, found: Tensor, expected: Tensor, tolerance: float) -> float:
    error = float((found - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise RunError(
            f"{whose} change of the weights is off by {error:.1e} of its size, where rounding "
            f"explains {tolerance:.0e}."
        )
    return error


_NO_GRAPH = "Train with --set execution.cuda_graph=false, and report this as a bug."

# A capture that fails can leave CUDA unusable in this process, so captures come last.
CHECKS = {
    "compilers": Row(
        _compilers,
        "Install what is missing: on Debian and Ubuntu, apt-get install g++ python3-dev. Until "
        "then everything works without compilation, more slowly.",
    ),
    "eager step": Row(
        _eager_step,
        "Trust no result from this device. Install a build of torch that suits the device and its "
        "driver, or use --device cpu. If that does not help, report this as a bug.",
    ),
    "mixed precision": Row(
        _mixed_precision,
        "Train with --set execution.precision=float32.",
        ["cuda"],
        ["eager step"],
    ),
    "tuned convolution": Row(
        _tuned_step,
        "Name a recent g++ in the variable CXX, or train with --set execution.tuned=false.",
        ["cpu"],
        ["eager step"],
    ),
    "compiled step": Row(
        partial(_against_eager, compile=True),
        "Delete inductor's cache, which is torchinductor_USER among the temporary files, and try "
        "again. If that does not help, train and evaluate with --no-compile.",
        needs=["compilers", "eager step"],
    ),
    "two processes": Row(
        _two_processes,
        "Use one device. To find the cause between GPUs, set NCCL_DEBUG=INFO, and try "
        "NCCL_P2P_DISABLE=1. GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the network.",
        needs=["eager step"],
    ),
    "attack": Row(
        _attack,
        "Trust no robust accuracy that is measured on this device, and report this as a bug.",
    ),
    "captured step": Row(
        partial(_against_eager, cuda_graph=True), _NO_GRAPH, ["cuda"], ["eager step"]
    ),
    "compiled and captured step": Row(
        partial(_against_eager, compile=True, cuda_graph=True),
        _NO_GRAPH,
        ["cuda"],
        ["compilers", "eager step", "compiled step", "captured step"],
    ),
}
