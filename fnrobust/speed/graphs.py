"""CUDA graphs, with which the host launches a whole pass or step in one call."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import tree
from ..parallel import CAPTURED, World
from ..tree import Tree
from ..tree.memory import overwrite
from .memory import is_out_of_memory

log = logging.getLogger("fnrobust")

T = TypeVar("T")

_WARM_UP_STEPS = 2


class Graphs:
    """CUDA graphs by key, which share one pool of memory.

    So a replay may overwrite whatever another graph allocated. A captured function should write
    its results into tensors that exist already, or they must be copied before the next replay.

    Attributes:
        capturing: True while a function is being captured, when nothing may wait for the device.
    """

    def __init__(self) -> None:
        self.capturing = False
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._stream: torch.cuda.Stream | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def warm_up(self, function: Callable[[], T]) -> T:
        """Run a function before its capture, since compiling and tuning cannot be captured."""
        if self._stream is None:
            self._stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = function()
        torch.cuda.synchronize()
        return result

    def capture(self, key: Hashable, function: Callable[[], T], *, collectives: bool = False) -> T:
        """Record a function's kernels without running them. Each replay fills what it returned.

        Args:
            collectives: The function communicates with other processes.
        """
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self._graphs.values())).pool() if self._graphs else None
        # Cached memory cannot be released to the pool during a capture. `torch.cuda.graph` always
        # empties the cache first, which is slow for the many small graphs of an evaluation.
        free, total = torch.cuda.mem_get_info()
        if free < 0.75 * total:
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            # The loader's and NCCL's threads go on using the device meanwhile.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            self.capturing = True
            try:
                result = function()
            finally:
                self.capturing = False
                graph.capture_end()
        torch.cuda.synchronize()
        self._graphs[key] = graph
        if collectives:
            CAPTURED.add(graph)
        return result

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()


class GraphedStep:
    """Replays `step(state, batch)`, which must write its result into the state that it is given.

    The first state becomes the graph's own memory, and every call returns it. Tensors of a later
    state that live elsewhere, such as new settings, are copied in.
    """

    def __init__(
        self, step: Callable[[Any, Any], tuple[Any, Any]], graphs: Graphs, world: World
    ) -> None:
        self._step, self._graphs, self._world = step, graphs, world
        self._key = object()

    def __call__(self, state: Tree, batch: Tree) -> tuple[Any, Any]:
        with torch.cuda.device_of(tree.leaves(batch)[0]):
            if self._key not in self._graphs:
                self._capture(state, batch)
            overwrite((self._state, self._batch), (state, batch))
            self._graphs.replay(self._key)
        return self._state, tree.map(Tensor.clone, self._metrics)

    def _capture(self, state: Tree, batch: Tree) -> None:
        self._state, self._batch = state, tree.map(Tensor.clone, batch)

        def step() -> Any:
            _, metrics = self._step(self._state, self._batch)
            return metrics

        # Warming up changes the state. Its copy waits on the host, where it costs no GPU memory.
        saved = tree.map(Tensor.cpu, state)
        with torch.random.fork_rng([torch.cuda.current_device()]):
            for _ in range(_WARM_UP_STEPS):
                self._graphs.warm_up(step)
        overwrite(state, saved)
        torch.cuda.synchronize()
        self._metrics = self._graphs.capture(self._key, step, collectives=self._world.size > 1)


def can_capture(model: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether the model's passes never wait for the host, as a CUDA graph requires."""

    def forward_and_backward() -> None:
        tree.value_and_grad(lambda images: (model(images), None), x)

    forward_and_backward()  # The first pass may wait, to tune its kernels.
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        forward_and_backward()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        log.info("The model synchronises with the host, so it runs without graphs: %s", error)
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
