"""CUDA graphs that share one pool of memory."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import tree
from ...tree.memory import is_out_of_memory
from ..inputs.model import Logits

log = logging.getLogger("fnrobust")

T = TypeVar("T")


class Graphs(dict[Hashable, torch.cuda.CUDAGraph]):
    """Graphs by key. Nothing that one allocates may outlive its replay."""

    stream: torch.cuda.Stream | None = None
    recording = False

    def rehearse(self, function: Callable[[], T]) -> T:
        """Run a function before it is recorded, so that it compiles and chooses its kernels."""
        self.stream = self.stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            result = function()
        torch.cuda.synchronize()
        return result

    def record(self, key: Hashable, function: Callable[[], Any]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self.values())).pool() if self else None
        free, total = torch.cuda.mem_get_info()
        if free < 0.75 * total:  # Cached memory cannot be released to the pool during capture.
            torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            self.recording = True
            try:
                function()
            finally:
                self.recording = False
                graph.capture_end()
        torch.cuda.synchronize()
        self[key] = graph
        return graph


def can_capture(model: Logits, x: Tensor) -> bool:
    """Whether the model's passes never wait for the host, as a CUDA graph requires."""

    def passes() -> None:
        tree.value_and_grad(lambda at: (model(at), None), x)

    passes()
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        passes()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        log.info("The model synchronises with the host, so it runs without graphs: %s", error)
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
