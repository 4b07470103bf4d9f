"""A whole step as one CUDA graph, which the host launches with one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..parallel import CAPTURED, World
from ..tree import Tree
from ..tree.memory import overwrite

_WARM_UP_STEPS = 2


class Graphed:
    """Replays `step(state, batch)`, which must write its result into the state it is given.

    The first state becomes the graph's own memory, and every call returns it. Leaves of a
    later state that live elsewhere, such as new settings, are copied in.
    """

    def __init__(
        self, step: Callable[[Any, Any], tuple[Any, Any]], pool: Any, world: World
    ) -> None:
        self.step, self.pool, self.world = step, pool, world
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, state: Tree, batch: Tree) -> tuple[Any, Any]:
        with torch.cuda.device_of(tree.leaves(batch)[0]):
            if self.graph is None:
                self.graph = self._capture(state, batch)
            overwrite(self.inputs, (state, batch))
            self.graph.replay()
        return self.inputs[0], tree.map(Tensor.clone, self.metrics)

    def _capture(self, state: Tree, batch: Tree) -> torch.cuda.CUDAGraph:
        self.inputs: tuple[Tree, Tree] = (state, tree.map(Tensor.clone, batch))
        # Compilation, kernel tuning and lazy set-up cannot be captured, so they happen here.
        # The state waits on the host meanwhile, where its copy costs no device memory.
        saved = tree.map(Tensor.cpu, state)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.random.fork_rng([stream.device]):
            for _ in range(_WARM_UP_STEPS):
                self.step(*self.inputs)
            overwrite(state, saved)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # The loader's and NCCL's threads go on using the device during the capture.
        with torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):
            self.metrics = self.step(*self.inputs)[1]
        if self.world.size > 1:
            CAPTURED.add(graph)
        return graph
