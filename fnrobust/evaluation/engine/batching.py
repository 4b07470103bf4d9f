"""How many images go through the model at once, and going on after running out of memory."""

import gc
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...errors import InputError, RunError
from ...parallel import World
from ...tree.memory import is_out_of_memory
from ..inputs.model import Logits

log = logging.getLogger("fnrobust")

T = TypeVar("T")

GROUP = 4
"""Batches that a process searches together. More stay fuller, but an interruption loses more."""

_COPIES = 16  # Of an image, in the state of a search while it is repacked.
_CPU_BYTES = 2**31
_LARGEST = 512


class _OutOfMemory(Exception):
    """Some process ran out of memory, and all know it."""


class Batching:
    """The batch size of all processes, which is halved whenever one runs out of memory.

    Attributes:
        release: Functions that let go of what was made for the last size.
    """

    def __init__(self, size: int, world: World) -> None:
        self.size, self.world = size, world
        self.release: list[Callable[[], None]] = []

    def share(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. A failure of one is raised on all. Call it within `retry`."""
        outcome: Any
        try:
            outcome = work()
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, (InputError, RunError))):
                raise
            # A new exception, as the traceback of this one holds the memory.
            outcome = _OutOfMemory(str(error)) if is_out_of_memory(error) else error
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
            self.size //= 2
            if self.world.rank == 0:
                log.warning("Out of memory. The evaluation goes on in batches of %d.", self.size)
            for release in self.release:
                release()
            gc.collect()
            if self.world.device.type == "cuda":
                torch.cuda.empty_cache()

    def locally(self, work: Callable[[], T]) -> T:
        """This process's result of work that all do, each by itself, in whatever batch fits."""
        kept: list[T] = []
        self.retry(lambda: self.share(lambda: kept.append(work())))
        return kept[-1]

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.size) if len(rows) else ()


def fitting_batch_size(model: Logits, x: Tensor) -> int:
    """The batch size for images like `x`, from the memory that a pass over one needs.

    On a CPU it is also small enough to stay in the caches.
    """
    pixels = x[0].numel()
    need = GROUP * _COPIES * 4 * pixels
    if len(x) > 1:  # A backward pass also holds gradients and scratch space.
        need += 3 * max(_saved_bytes(model, x[:2]) - _saved_bytes(model, x[:1]), 0) // 2
    if not x.is_cuda:
        return max(min(max(2**18 // pixels, 8), 256, _CPU_BYTES // need), 1)
    unused = torch.cuda.memory_reserved(x.device) - torch.cuda.memory_allocated(x.device)
    # Half, because a graph is rehearsed beside the pool of those that are already recorded.
    fitting = (torch.cuda.mem_get_info(x.device)[0] + unused) // (2 * need)
    return min(fitting // 8 * 8 or max(fitting, 1), _LARGEST)


def _saved_bytes(model: Logits, x: Tensor) -> int:
    """What a forward pass keeps for the backward one."""
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        saved[id(tensor)] = tensor
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
        model(x.clone().requires_grad_())
    total = sum(tensor.numel() * tensor.element_size() for tensor in saved.values())
    saved.clear()
    return total
