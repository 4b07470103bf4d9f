"""Making a search's moves by replaying CUDA graphs.

A graph reads and writes fixed memory. So each size of batch has one batch that the graphs work on
in place, and each kind of pass has one reading. Every pass through the model is a graph, so that
all of them share one pool of memory.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .... import tree
from ....searches import Move, Reading, State
from ....speed.graphs import Graphs
from ....tree.memory import overwrite
from ._batch import RunBatch, Task
from ._compiling import DifferentResult, readings_agree, states_agree
from ._stepping import Stepper


class Replayer:
    """The graphs of one task. The first replay of each is compared with the plain result."""

    def __init__(self, stepper: Stepper, graphs: Graphs) -> None:
        self._graphs = graphs
        self._stepper = stepper
        self._batches: dict[int, RunBatch] = {}
        self._readings: dict[Hashable, Reading] = {}

    def advance(self, task: Task, batch: RunBatch, moves: Sequence[Move]) -> RunBatch:
        fixed = self._copy_in(batch)
        for move in moves:
            reading = self._look(task, move, fixed)
            self._update(task, move, fixed, reading)
        return tree.map(torch.clone, fixed)

    def _copy_in(self, batch: RunBatch) -> RunBatch:
        size = len(batch.y)
        if size in self._batches:
            overwrite(self._batches[size], batch)
        else:
            self._batches[size] = tree.map(_contiguous_copy, batch)
        return self._batches[size]

    def _look(self, task: Task, move: Move, batch: RunBatch) -> Reading:
        """The reading at the batch's point. This also adds to its sum of gradients."""
        key = (len(batch.y), move.gradient, move.look, self._stepper.softening(move))
        if key in self._graphs:
            self._graphs.replay(key)
            return self._readings[key]

        def look() -> tuple[Reading, Tensor]:
            return self._stepper.look(task, move, batch)

        expected, _ = self._graphs.warm_up(lambda: tree.map(torch.clone, look()))
        reading = self._readings[key] = tree.map(torch.empty_like, expected)
        self._graphs.capture(key, lambda: overwrite((reading, batch.gradient_sum), look()))
        self._graphs.replay(key)
        if not readings_agree(reading, expected):
            raise DifferentResult
        return reading

    def _update(self, task: Task, move: Move, batch: RunBatch, reading: Reading) -> None:
        """Update the batch's state in place."""
        key = (len(batch.y), id(move))

        def update() -> State:
            return self._stepper.update(task, move, batch, reading)

        if not task.repeats(move):
            overwrite(batch.state, update())
        elif key in self._graphs:
            self._graphs.replay(key)
        else:
            expected = self._graphs.warm_up(lambda: tree.map(torch.clone, update()))
            self._graphs.capture(key, lambda: overwrite(batch.state, update()))
            self._graphs.replay(key)
            if not states_agree(batch.state, expected):
                raise DifferentResult


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
