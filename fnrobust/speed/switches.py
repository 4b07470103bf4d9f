"""torch's global switches for CUDA kernels, as a training run sets them and puts them back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .compile import tf32_products


@contextmanager
def training_kernels(*, deterministic: bool) -> Iterator[None]:
    """TF32, and either tuned kernels or only those that give the same bits each time.

    A caller who has asked torch for determinism keeps it, and gets no tuning: which kernel wins a
    timing can differ from run to run.
    """
    cudnn = torch.backends.cudnn
    tuned = cudnn.benchmark
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = not (deterministic or repeatable)
    try:
        with tf32_products(True), _deterministic_algorithms() if deterministic else nullcontext():
            yield
    finally:
        cudnn.benchmark = tuned


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    """torch's one call sets three switches, and the compiler's is among them."""
    from torch._inductor import config as inductor

    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    compiler = inductor.deterministic
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        inductor.deterministic = compiler
