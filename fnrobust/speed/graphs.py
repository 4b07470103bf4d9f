"""CUDA graphs, with which the host launches a whole pass or step in one call."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import tree
from ..parallel import CAPTURED, World
from ..torch_internals.capture import recording
from ..tree import Tree
from ..tree.memory import overwrite
from .memory import is_out_of_memory

log = logging.getLogger("fnrobust")

T = TypeVar("T")


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Any


class Graphs:
    """CUDA graphs by key, which share one pool of memory.

    So a replay may overwrite whatever another graph allocated. A captured function should write
    its results into tensors that exist already, or they must be copied before the next replay.

    Attributes:
        capturing: True while a function is being captured, when nothing may wait for the device.
    """

    def __init__(self) -> None:
        self.capturing = False
        self._captured: dict[Hashable, _Captured] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def warm_up(self, function: Callable[[], T]) -> T:
        """Run a function before its capture, since compiling and tuning cannot be captured."""
        with _on_capture_stream():
            return function()

    def capture(
        self, key: Hashable, function: Callable[[], object], *, collectives: bool = False
    ) -> None:
        """Record a function's kernels without running them.

        Args:
            collectives: The function communicates with other processes.
        """
        graph = torch.cuda.CUDAGraph()
        # A pool ends with its last graph, so its name cannot be kept for later ones.
        other = next(iter(self._captured.values()), None)
        pool = other.graph.pool() if other else torch.cuda.graph_pool_handle()
        # Cached memory cannot be released to the pool during a capture. `torch.cuda.graph` always
        # empties the cache first, which is slow for the many small graphs of an evaluation.
        free, total = torch.cuda.mem_get_info()
        if free < 0.75 * total:
            torch.cuda.empty_cache()
        if collectives:
            CAPTURED.add(graph)
        self.capturing = True
        try:
            with _on_capture_stream(), recording(graph, pool):
                result = function()
        finally:
            self.capturing = False
        self._captured[key] = _Captured(graph, result)

    def result(self, key: Hashable) -> Any:
        """What the captured function returned, which each replay fills."""
        return self._captured[key].result

    def replay(self, key: Hashable) -> None:
        self._captured[key].graph.replay()

    def release(self) -> None:
        """Destroy the graphs and give up their pool, whoever still refers to this object."""
        for graph, _ in self._captured.values():
            graph.reset()
        self._captured.clear()


class GraphedStep:
    """Replays `step(state, batch)`, which must write its result into the state that it is given.

    The first state becomes the graph's own memory, and every call returns it. Tensors of a later
    state that live elsewhere, such as new settings, are copied in. Once `graphs` has been released,
    the next call captures again.
    """

    def __init__(
        self, step: Callable[[Any, Any], tuple[Any, Any]], graphs: Graphs, world: World
    ) -> None:
        self._step, self._graphs, self._world = step, graphs, world
        self._key = object()

    def __call__(self, state: Tree, batch: Tree) -> tuple[Any, Any]:
        images = tree.leaves(batch)[0]
        with torch.cuda.device_of(images):
            if self._key not in self._graphs:
                self._capture(state, tree.map(Tensor.clone, batch))
            own_state, own_batch, metrics = self._graphs.result(self._key)
            overwrite((own_state, own_batch), (state, batch))
            self._graphs.replay(self._key)
            if self._world.size > 1:
                # Torch's watchdog does not see a graph's collectives. It sees this one, which is
                # queued behind them, so that a lost process still ends in the timeout.
                self._world.sum(torch.zeros(1, device=images.device))
        return own_state, tree.map(Tensor.clone, metrics)

    def _capture(self, state: Tree, batch: Tree) -> None:
        def step() -> tuple[Tree, Tree, Tree]:
            _, metrics = self._step(state, batch)
            return state, batch, metrics

        # Warming up changes the state. Its copy waits on the host, where it costs no GPU memory.
        saved = tree.map(Tensor.cpu, state)
        try:
            with torch.random.fork_rng([torch.cuda.current_device()]):
                self._graphs.warm_up(step)  # The first may wait, to compile and to tune.
                self._graphs.warm_up(_waits_refused()(step))
        finally:
            overwrite(state, saved)
        self._graphs.capture(self._key, step, collectives=self._world.size > 1)


def can_capture(model: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether the model's passes never wait for the host, as a CUDA graph requires."""

    def forward_and_backward() -> None:
        tree.value_and_grad(lambda images: (model(images), None), x)

    forward_and_backward()  # The first pass may wait, to tune its kernels.
    try:
        with _waits_refused():
            forward_and_backward()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        log.info("The model synchronises with the host, so it runs without graphs: %s", error)
        return False
    return True


@contextmanager
def _waits_refused() -> Iterator[None]:
    """Let a wait for the device raise. Here that does no harm, but it would spoil a capture."""

    def set_mode(mode: int | str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode(mode)

    before = torch.cuda.get_sync_debug_mode()
    set_mode("error")
    try:
        yield
    finally:
        set_mode(before)


@contextmanager
def _on_capture_stream() -> Iterator[None]:
    """Queue the block's work on that stream, after what came before and before what follows."""
    usual, stream = torch.cuda.current_stream(), _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Freed memory serves only its own stream again, and cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
