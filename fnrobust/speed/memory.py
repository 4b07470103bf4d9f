"""How many images fit in memory, and going on with fewer after running out of it."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import InputError, RunError
from ..parallel import World

log = logging.getLogger("fnrobust")

T = TypeVar("T")

# The rest is for fragmentation, and for warming up a CUDA graph beside those already captured.
_USABLE_SHARE = 0.6
_LARGEST_GPU_BATCH = 512
_LARGEST_CPU_BATCH = 256
_CPU_BATCH_BYTES = 2**31
_CACHED_PIXELS = 2**18  # A CPU is quickest on batches that stay in its caches.
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "ALLOC_FAILED",  # cuBLAS, cuFFT, cuSOLVER and cuDNN 8
    "ALLOCATION_FAILED",  # cuDNN 9 and cuRAND
    # Torch passes over each way of convolving whose workspace does not fit, and then says:
    "was unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, cuDNN and cuBLAS raise a plain RuntimeError, so its text is read."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def available_bytes(device: torch.device, processes: int = 1) -> float:
    """The memory to plan with. On a CPU it does not depend on the load, so that runs repeat."""
    if device.type != "cuda":
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return _USABLE_SHARE * physical / processes
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _USABLE_SHARE * (free + cached)


def activation_bytes(model: Callable[[Tensor], Tensor], x: Tensor) -> int:
    """What a forward pass keeps for the backward pass, for each image.

    It is the difference between passes over two images of `x` and one, which leaves out the
    weights. If `x` has only one image, the size of that image is returned.
    """
    if len(x) == 1:
        return x.nbytes
    return max(_saved_bytes(model, x[:2]) - _saved_bytes(model, x[:1]), x[0].nbytes)


def _saved_bytes(model: Callable[[Tensor], Tensor], x: Tensor) -> int:
    saved: dict[int, Tensor] = {}  # By identity, since several layers may save one tensor.

    def pack(tensor: Tensor) -> Tensor:
        saved[id(tensor)] = tensor
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        model(x.detach().clone().requires_grad_())
    total = sum(tensor.numel() * tensor.element_size() for tensor in saved.values())
    saved.clear()  # The graph holds the hook, so this would be a cycle.
    return total


def fitting_batch_size(
    model: Callable[[Tensor], Tensor], x: Tensor, *, copies: int = 16, processes: int = 1
) -> int:
    """A batch size for attacking images like `x`.

    Args:
        copies: How many copies of each image the attack holds.
        processes: How many processes share the host's memory.
    """
    pixels = x[0].numel()
    # Beside the activations, a backward pass holds gradients and scratch space.
    each = 1.8 * activation_bytes(model, x) + copies * 4 * pixels
    room = available_bytes(x.device, processes)
    if x.is_cuda:
        size = min(int(room / each), _LARGEST_GPU_BATCH)
        if size > 8:
            size -= size % 8  # Tensor cores prefer multiples of 8.
    else:
        cached = max(_CACHED_PIXELS // pixels, 8)
        size = min(int(min(room, _CPU_BATCH_BYTES) / each), cached, _LARGEST_CPU_BATCH)
    return max(size, 1)


class _OutOfMemory(Exception):
    """Some process ran out of memory, and all of them know it."""


class Batching:
    """A batch size that is halved, on all processes of `world`, whenever one runs out of memory.

    Args:
        activity: What the warning says goes on with smaller batches.
    """

    def __init__(self, size: int, world: World, activity: str = "The evaluation") -> None:
        self.size, self.world, self._activity = size, world, activity
        self._releases: list[Callable[[], None]] = []

    @contextmanager
    def holding(self, release: Callable[[], None]) -> Iterator[None]:
        """Free what was made for a size, such as CUDA graphs, at each halving and at the end."""
        self._releases.append(release)
        try:
            yield
        finally:
            self._releases.remove(release)
            release()

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.size) if len(rows) else ()

    def locally(self, work: Callable[[], T]) -> T:
        """This process's result of `work`, which every process runs, and which reads `size`."""
        results: list[T] = []
        self.retry(lambda: self.share(lambda: results.append(work())))
        return results[-1]

    def share(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. A failure of one is raised on all. Call it within `retry`."""
        outcome: Any
        try:
            outcome = work()
        except Exception as error:
            if is_out_of_memory(error):
                outcome = _OutOfMemory(str(error))  # The original's traceback holds the memory.
            elif isinstance(error, InputError | RunError):
                outcome = error
            else:
                raise
        outcomes = self.world.gather(outcome)
        for each in (outcome, *outcomes):
            if isinstance(each, Exception):
                raise each
        return outcomes

    def retry(self, work: Callable[[], T]) -> T:
        """Do `work` again with half the batch, as long as a `share` in it runs out of memory."""
        while True:
            try:
                return work()
            except _OutOfMemory as error:
                if self.size == 1:
                    raise RunError(f"Even one image needs too much memory: {error}") from None
            self._halve()

    def _halve(self) -> None:
        self.size //= 2
        if self.world.rank == 0:
            log.warning(
                "Out of memory. %s goes on with %d images at a time.", self._activity, self.size
            )
        for release in self._releases:
            release()
        gc.collect()
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
