"""Contexts that set torch's global switches for TF32 and determinism, and put them back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..torch_internals.hardware import deterministic_algorithms


@contextmanager
def training_kernels(*, deterministic: bool) -> Iterator[None]:
    """TF32, and either tuned kernels or only those that give the same bits each time.

    A caller who has asked torch for determinism keeps it, and gets no tuning: which kernel wins a
    timing can differ from run to run.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = not (deterministic or repeatable)
    algorithms = deterministic_algorithms() if deterministic else nullcontext()
    try:
        with tf32_products(True), algorithms:
            yield
    finally:
        cudnn.benchmark = before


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
