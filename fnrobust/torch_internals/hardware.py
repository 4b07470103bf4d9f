"""What the processor can do, and which kernels torch may choose."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def cpu_has_bfloat16() -> bool:
    """Whether the processor computes in bfloat16 itself, and does not emulate it."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def cpu_has_vnni() -> bool:
    """Whether AVX-512 here has an instruction for sums of products of bytes."""
    return torch.cpu._is_vnni_supported()


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Turn them on, and afterwards restore all three switches that torch's one call sets."""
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
