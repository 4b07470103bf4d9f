"""From a network and its bounds to a `Problem`, in which only the unstable units are left."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import tree
from ..bounds import Bounds, Lines, Relu, Step, backward, dot, forward
from ._dual import Clock, Problem, bound, tune, whole
from ._layers import Fixed, Relus
from ._matrix import Entries, Matrix

# These keep the problem within about 1 GB.
_MOST_UNITS = 2**15
_MOST_ENTRIES = 2**23

_TIGHTENING_STEPS = 1200  # In all for a layer's units. Each unit gets from 4 to 24.


class GaveUpError(Exception):
    """The problem is too large, or its time has run out."""


class Collapsed:
    """A network's unstable units as a `problem`, and its other values as functions of those.

    Each layer's ranges are tightened before the next is added. Half of the time may go to that.

    Raises:
        GaveUpError: If there are too many units or weights, or the deadline passes.
    """

    def __init__(self, bounds: Bounds, deadline: float) -> None:
        self.problem = Problem(bounds.region)
        self._bounds, self._deadline, self._entries = bounds, deadline, 0
        self._units: dict[int, Tensor] = {}  # By node, the outputs that are variables.

        unstable = {index: _unstable(bounds, index) for index in sorted(bounds.steps)}
        if sum(map(len, unstable.values())) > _MOST_UNITS:
            raise GaveUpError
        start = time.monotonic()
        for done, (index, units) in enumerate(unstable.items(), 1):
            if not len(units):
                self._units[index] = units
            elif isinstance(bounds.network[index].rule, Relu):
                until = start + (deadline - start) / 2 * done / len(unstable)
                self._add_relus(index, units, partial(is_past, until))
            else:
                self._add_fixed(index, units)

    def below(self, rows: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Linear functions of the variables that lie below `rows`·(the value of node `start`).

        Returns:
            Their coefficients, with a column for each function, and their constants.
        """
        if is_past(self._deadline):
            raise GaveUpError
        found = {index: rows.new_zeros(len(rows), len(at)) for index, at in self._units.items()}

        def set_aside(index: int, step: Step, on_outputs: Tensor) -> tuple[Tensor, Tensor]:
            flat, units = on_outputs.reshape(len(rows), -1), self._units[index]
            found[index] = flat[:, units]
            return step(flat.index_fill(1, units, 0).reshape(on_outputs.shape))

        steps = self._bounds.steps
        steps = steps | {index: partial(set_aside, index, steps[index]) for index in self._units}
        on_nodes, constant = backward(self._bounds._replace(steps=steps), rows[None], start)
        on_pixels, rounding = on_nodes[0], self._bounds.slack[0]
        assert rounding is not None
        coefficients = torch.cat([on_pixels[0].flatten(1), *found.values()], 1)
        constant = constant - dot(on_pixels.abs(), rounding)
        return coefficients.T, constant[0] + coefficients @ self.problem.centre[:, 0]

    def _add_relus(self, index: int, units: Tensor, out_of_time: Clock) -> None:
        (source,) = self._bounds.network[index].inputs
        known = self._bounds.values[source]
        low, high = known.low.flatten(), known.high.flatten()
        steps = min(max(_TIGHTENING_STEPS // len(units), 4), 24)
        inputs, variables = self._at_image(source), self._variables_at_image()

        parts, kept, biases, slacks = [], [], [], []
        for some, rows in self._chunks(units, source):
            coefficients, floor = self.below(rows, source)
            # Stable units are linear, so only the slack keeps these functions below the inputs.
            bias = inputs[some] - variables @ coefficients
            slack = (bias - floor).abs()
            if self.problem.layers and not out_of_time():
                objective = torch.cat([coefficients, -coefficients], 1)
                ends = whole(self.problem, objective, torch.cat([bias - slack, -bias - slack]))
                ends = tune(self.problem, ends, steps=steps, rate=1.0, out_of_time=out_of_time)
                least, negated_most = bound(self.problem, ends).value.chunk(2)
                low[some], high[some] = low[some].maximum(least), high[some].minimum(-negated_most)
            unstable = (low[some] < 0) & (high[some] > 0)
            parts.append(self._counted(coefficients.T[unstable], sum(map(len, kept))))
            kept.append(some[unstable])
            biases.append(bias[unstable])
            slacks.append(slack[unstable])

        units, bias, slack = torch.cat(kept), torch.cat(biases)[:, None], torch.cat(slacks)[:, None]
        # The lines of the units that are now stable are exact, and the others' go unused.
        on = (low >= 0).to(low.dtype).reshape(known.centre.shape)
        steps_now = self._bounds.steps | {index: Lines(on, 0 * on, on, 0 * on)}
        self._bounds, self._units[index] = self._bounds._replace(steps=steps_now), units
        if len(units):
            matrix = self._matrix(parts, len(units))
            sizes = matrix.abs()
            reach = sizes @ self.problem.radius + slack
            self._append(
                Relus(matrix, sizes, bias, slack, reach, low[units, None], high[units, None])
            )

    def _add_fixed(self, index: int, units: Tensor) -> None:
        parts, biases = [], []
        for sign in (1, -1):
            for _, rows in self._chunks(units, index):
                coefficients, bias = self.below(sign * rows, index)
                parts.append(self._counted(coefficients.T, sum(map(len, biases))))
                biases.append(bias)
        centre, radius = (each.flatten()[units, None] for each in self._bounds.values[index])
        matrix = self._matrix(parts, 2 * len(units))
        self._units[index] = units
        self._append(Fixed(matrix, torch.cat(biases)[:, None], centre, radius))

    def _append(self, layer: Relus | Fixed) -> None:
        self.problem = Problem(self.problem.region, (*self.problem.layers, layer))

    def _chunks(self, units: Tensor, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the units at a time, and the rows that pick them from a node's value."""
        network = self._bounds.network
        widest = max(math.prod(node.shape) for node in network[: index + 1])
        size, shape = min(self.problem.batch_size // 2, 2**23 // widest + 1), network[index].shape
        for some in units.split(size):
            yield some, F.one_hot(some, math.prod(shape)).double().reshape(-1, *shape)

    def _counted(self, rows: Tensor, first_row: int) -> Entries:
        entries = Entries.of(rows, first_row)
        self._entries += len(entries.values)
        if self._entries > _MOST_ENTRIES:
            raise GaveUpError
        return entries

    def _matrix(self, parts: list[Entries], height: int) -> Matrix:
        entries = tree.map(lambda *each: torch.cat(each), *parts)
        return Matrix.of(entries, height, len(self.problem.radius))

    def _at_image(self, index: int) -> Tensor:
        return forward(self._bounds.network[: index + 1], self._bounds.region.centre).flatten()

    def _variables_at_image(self) -> Tensor:
        outputs = [self._at_image(index)[units] for index, units in self._units.items()]
        return torch.cat([self._at_image(0), *outputs]) - self.problem.centre[:, 0]


def is_past(deadline: float) -> bool:
    return time.monotonic() >= deadline


def _unstable(bounds: Bounds, index: int) -> Tensor:
    """The positions of a nonlinear node's outputs that may not be linear in its input."""
    node = bounds.network[index]
    if isinstance(bounds.steps[index], Lines):
        unstable = node.rule.is_unstable(bounds.values[node.inputs[0]])
    else:
        unstable = bounds.values[index].radius > 0
    return unstable.flatten().nonzero()[:, 0]
