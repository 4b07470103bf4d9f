"""Capturing a CUDA graph so that a failure leaves the device fit for more work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def recording(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> Iterator[None]:
    """Capture the block's kernels, on the current stream."""
    # The loader's and NCCL's threads go on using the device meanwhile.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        yield
    except BaseException:
        with suppress(RuntimeError):  # Its "previous error" would hide the cause.
            graph.capture_end()
        _tidy_up(graph, pool)
        raise
    try:
        graph.capture_end()
    except RuntimeError:
        _tidy_up(graph, pool)
        raise


def _tidy_up(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """When `capture_end` raises, torch 2.11 skips the rest of its work.

    The allocator then goes on recording into the pool, and frees no cached memory again. And the
    generator stays in capture mode, in which every draw raises.
    """
    graph.reset()
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # The first call raises where torch has seen to the pool itself.
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)

    # Only a capture that ends well takes the generator out of that mode.
    harmless, number = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    harmless.capture_begin(capture_error_mode="thread_local")
    number.add_(1)  # Torch warns of an empty graph.
    harmless.capture_end()
