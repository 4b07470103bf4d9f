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
from ...speed.check import distance, is_close, norm
from ...speed.compile import cannot_compile, cpp_compiler, python_headers
from ...speed.switches import ieee_float32
from ._workload import Steps, plain_change, residual_network, small_network, speedup

_ROUNDING = 1e-3  # Of the size of an update. Float32 gives about 1e-5, and TF32 would give more.
_COARSE = 0.1  # For 16 bits, and for ReLU, where rounding moves a few units across the kink.
_PEER_SECONDS = 60


class Finding(NamedTuple):
    """What a check that passed has seen. One that fails raises."""

    detail: str
    speedup: float | None = None


class Procedure(NamedTuple):
    """How to run a check, and what to do if it fails.

    Attributes:
        devices: The kinds of device that it applies to.
        needs: Checks that must not have failed.
    """

    run: Callable[[torch.device], Finding]
    remedy: str
    devices: Collection[str] = ("cpu", "cuda")
    needs: Collection[str] = ()


def _compilers(device: torch.device) -> Finding:
    missing = cannot_compile(device)
    if missing:
        raise RunError(missing)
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
    errors = []
    for each in devices:
        found = Steps(module, World(device=each)).change
        errors.append(_relative_error(found, expected, _ROUNDING, on=str(each)))
    names = ", ".join(map(str, devices))
    return Finding(f"On {names} it is within {max(errors):.0e} of plain PyTorch on the CPU.")


def _against_eager(device: torch.device, tolerance: float = _ROUNDING, **execution: Any) -> Finding:
    module, world = small_network(), World(device=device)
    usual, other = Steps(module, world), Steps(module, world, **execution)
    error = _relative_error(other.change, usual.change, tolerance, on=str(device))
    return Finding(f"It is within {error:.0e} of the eager step.", speedup(other, usual))


def _tuned_step(device: torch.device) -> Finding:
    kernels = quick.describe()
    if kernels is None:
        raise RunError("The tuned convolution could not be built. It needs a compiler with OpenMP.")
    module, world = residual_network(), World(device=device)
    usual, tuned = Steps(module, world), Steps(module, world, tuned=True)
    if tuned.trainer.tuning(tuned.batch) is None:
        raise RunError("The tuned convolution was built, but it disagrees with torch's own.")
    error = _relative_error(tuned.change, usual.change, _COARSE, on=str(device))
    detail = f"With {kernels}, PreActResNet-18 is within {error:.0e} of the eager step."
    return Finding(detail, speedup(tuned, usual))


def _mixed_precision(device: torch.device) -> Finding:
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    precision = "bfloat16" if has_bfloat16 else "float16"
    found = _against_eager(device, tolerance=_COARSE, precision=precision)
    return Finding(f"The precision is {precision}. {found.detail}", found.speedup)


def _attack(device: torch.device) -> Finding:
    """A linear model of two classes falls to Linf exactly where its margin is below ε‖w‖₁."""
    count = 64
    pixel_key, weight_key = random.split(random.key(2))
    x = 0.25 + random.uniform(pixel_key, (count, 3, 8, 8)) / 2  # The box is out of reach.
    w = random.normal(weight_key, (x[0].numel(),))
    margins = (x.flatten(1).double() - 0.5) @ w.double()
    y = (margins > 0).long()
    minimum_radii = margins.abs() / w.abs().sum()
    eps = float(minimum_radii.quantile(0.5))  # Half of the images fall.

    with random.forked(weight_key):  # The layer draws initial weights, which are then replaced.
        linear = nn.Linear(len(w), 2).requires_grad_(False)
    linear.weight.copy_(torch.stack([torch.zeros_like(w), w]))
    linear.bias.copy_(linear.weight.sum(1) / -2)
    model = nn.Sequential(nn.Flatten(), linear).to(device)

    result = evaluation.evaluate(model, x, y, attacks.linf(eps), ["apgd-ce"], compile=False)
    withstood = result.broken_by != 0  # Later stages would make up for a fault in the gradients.
    wrong = int((withstood != (minimum_radii > eps)).sum())
    if wrong:
        raise RunError(f"APGD gave the wrong verdict for {wrong} of {count} images.")
    return Finding(f"APGD gives the exact verdict for all {count} images of a linear model.")


def _two_processes(device: torch.device) -> Finding:
    kind = "cuda" if device.type == "cuda" and torch.cuda.device_count() > 1 else "cpu"
    shared = spread(_one_of_two, {"kind": kind}, 2, kind)
    alone = Steps(small_network(), World()).change
    error = _relative_error(shared, alone, _ROUNDING, on="two processes")
    link = "two GPUs, over NCCL," if kind == "cuda" else "two CPU processes, over gloo,"
    return Finding(f"The step of {link} is within {error:.0e} of that of one process.")


def _one_of_two(kind: str) -> Tensor:
    with parallel.join(kind, timeout=_PEER_SECONDS) as world, ieee_float32():
        return Steps(small_network(), world, batch_norm="sync").change


def _relative_error(found: Tensor, expected: Tensor, tolerance: float, *, on: str) -> float:
    """How far apart two changes of the weights are. The check fails if it is past the tolerance."""
    error = distance(found, expected) / norm(expected)
    if not is_close(found, expected, tolerance):
        raise RunError(
            f"On {on}, the change of the weights is off by {error:.1e} of its size, where rounding "
            f"explains {tolerance:.0e}."
        )
    return error


_NO_GRAPH = "Train with --set execution.cuda_graph=false, and report this as a bug."

# A capture that fails can leave CUDA unusable in this process, so captures come last.
CHECKS = {
    "compilers": Procedure(
        _compilers,
        "Install what is missing: on Debian and Ubuntu, apt-get install g++ python3-dev. Until "
        "then everything works without compilation, more slowly.",
    ),
    "eager step": Procedure(
        _eager_step,
        "Trust no result from this device. Install a build of torch that suits the device and its "
        "driver, or use --device cpu. If that does not help, report this as a bug.",
    ),
    "mixed precision": Procedure(
        _mixed_precision,
        "Train with --set execution.precision=float32.",
        devices=["cuda"],
        needs=["eager step"],
    ),
    "tuned convolution": Procedure(
        _tuned_step,
        "Name a recent g++ in the variable CXX, or train with --set execution.tuned=false.",
        devices=["cpu"],
        needs=["eager step"],
    ),
    "compiled step": Procedure(
        partial(_against_eager, compile=True),
        "Delete inductor's cache, which is torchinductor_USER among the temporary files, and try "
        "again. If that does not help, train and evaluate with --no-compile.",
        needs=["compilers", "eager step"],
    ),
    "two processes": Procedure(
        _two_processes,
        "Use one device. To find the cause between GPUs, set NCCL_DEBUG=INFO, and try "
        "NCCL_P2P_DISABLE=1. GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the network.",
        needs=["eager step"],
    ),
    "attack": Procedure(
        _attack,
        "Trust no robust accuracy that is measured on this device, and report this as a bug.",
    ),
    "captured step": Procedure(
        partial(_against_eager, cuda_graph=True), _NO_GRAPH, devices=["cuda"], needs=["eager step"]
    ),
    "compiled and captured step": Procedure(
        partial(_against_eager, compile=True, cuda_graph=True),
        _NO_GRAPH,
        devices=["cuda"],
        needs=["compilers", "eager step", "compiled step", "captured step"],
    ),
}
