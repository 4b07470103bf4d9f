"""From a network and its bounds to a `Problem`, in which only the unstable units are left."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..bounds import Bounds, Lines, Nonlinear, Relu, Step, backward, dot, forward
from ._deadline import Deadline
from ._dual import Problem, bound, tune, whole
from ._layers import Fixed, Layer, Relus
from ._matrix import Matrix, Rows

# These keep the problem within about 1 GB.
_MOST_UNITS = 2**15
_MOST_ENTRIES = 2**23

_TIGHTENING_STEPS = 1200  # A layer's units share these, but each gets from 4 to 24.


class GaveUpError(Exception):
    """The problem is too large, or its time has run out."""


class Collapsed:
    """A network's unstable units as a `problem`, and its other values as functions of those.

    Each layer's ranges are tightened before the next is added. Half of the time may go to that.

    Raises:
        GaveUpError: If there are too many units or weights, or the deadline passes.
    """

    def __init__(self, bounds: Bounds, deadline: Deadline) -> None:
        self.problem = Problem(bounds.region)
        self._bounds, self._deadline, self._entries = bounds, deadline, 0
        self._units: dict[int, Tensor] = {}  # By node, the outputs that are variables.
        self._image = (bounds.region.centre - bounds.region.box.centre).flatten()  # Its variables.

        unstable = {index: _unstable(bounds, index) for index in sorted(bounds.steps)}
        unstable = {index: units for index, units in unstable.items() if len(units)}
        if sum(map(len, unstable.values())) > _MOST_UNITS:
            raise GaveUpError
        share = deadline.seconds_left() / 2 / max(len(unstable) - 1, 1)  # The first needs none.
        for index, units in unstable.items():
            if isinstance(bounds.network[index].rule, Relu):
                self._add_relus(index, units, min(deadline, Deadline.after(share)))
            else:
                self._add_fixed(index, units)

    def below(self, rows: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Linear functions of the variables that lie below `rows`·(the value of node `start`).

        Returns:
            Their coefficients, with a column for each function, and their constants.
        """
        if self._deadline.has_passed():
            raise GaveUpError
        on_units = {index: rows.new_zeros(len(rows), len(at)) for index, at in self._units.items()}

        def set_aside(index: int, step: Step, on_outputs: Tensor) -> tuple[Tensor, Tensor]:
            """Keep the coefficients on the variables, and pass the rest back."""
            flat, units = on_outputs.reshape(len(rows), -1), self._units[index]
            on_units[index] = flat[:, units]
            return step(flat.index_fill(1, units, 0).reshape(on_outputs.shape))

        steps = self._bounds.steps
        steps = steps | {index: partial(set_aside, index, steps[index]) for index in self._units}
        on_nodes, constant = backward(self._bounds._replace(steps=steps), rows[None], start)
        on_pixels, pixel_slack = on_nodes[0], self._bounds.slack[0]
        assert pixel_slack is not None
        constant = constant - dot(on_pixels.abs(), pixel_slack)
        coefficients = torch.cat([on_pixels[0].flatten(1), *on_units.values()], 1)
        return coefficients.T, constant[0] + coefficients @ self.problem.centre[:, 0]

    def _add_relus(self, index: int, units: Tensor, tightening: Deadline) -> None:
        (source,) = self._bounds.network[index].inputs
        known, at_image = self._bounds.values[source], self._at_image(source)
        low, high = known.low.flatten(), known.high.flatten()
        bias, slack, parts = torch.zeros_like(low), torch.zeros_like(low), []
        steps = min(max(_TIGHTENING_STEPS // len(units), 4), 24)
        for some, picks in self._chunks(units, source):
            coefficients, floor = self.below(picks, source)
            # Stable units are linear, so only the slack keeps these functions below the inputs.
            bias[some] = at_image[some] - self._image @ coefficients
            slack[some] = (bias[some] - floor).abs()
            if self.problem.has_relus and not tightening.has_passed():
                least, most = _range(self.problem, coefficients, steps, tightening)
                low[some] = low[some].maximum(least + bias[some] - slack[some])
                high[some] = high[some].minimum(most + bias[some] + slack[some])
            parts.append(self._compress(coefficients.T[(low[some] < 0) & (high[some] > 0)]))

        # More units may now be stable. The others become variables, whose lines go unused.
        on = (low >= 0).to(low.dtype).reshape(known.centre.shape)
        lines = Lines(on, 0 * on, on, 0 * on)
        self._bounds = self._bounds._replace(steps=self._bounds.steps | {index: lines})
        units = units[(low[units] < 0) & (high[units] > 0)]
        if len(units):
            matrix = Matrix.of(parts, len(self.problem.radius))
            bias, slack, low, high = (each[units, None] for each in (bias, slack, low, high))
            sizes = matrix.abs()
            reach = sizes @ self.problem.radius + slack
            self._append(index, units, Relus(matrix, sizes, bias, slack, reach, low, high))

    def _add_fixed(self, index: int, units: Tensor) -> None:
        parts, biases = [], []
        for sign in (1, -1):
            for _, picks in self._chunks(units, index):
                coefficients, bias = self.below(sign * picks, index)
                parts.append(self._compress(coefficients.T))
                biases.append(bias[:, None])
        centre, radius = (each.flatten()[units, None] for each in self._bounds.values[index])
        matrix = Matrix.of(parts, len(self.problem.radius))
        self._append(index, units, Fixed(matrix, torch.cat(biases), centre, radius))

    def _append(self, index: int, units: Tensor, layer: Layer) -> None:
        self.problem = Problem(self.problem.region, (*self.problem.layers, layer))
        self._units[index] = units
        self._image = torch.cat([self._image, self._at_image(index)[units] - layer.centre[:, 0]])

    def _chunks(self, units: Tensor, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the units at a time, and the rows that pick them from a node's value."""
        network = self._bounds.network
        widest = max(math.prod(node.shape) for node in network[: index + 1])
        size, shape = min(self.problem.batch_size // 2, 2**23 // widest + 1), network[index].shape
        for some in units.split(size):
            yield some, F.one_hot(some, math.prod(shape)).double().reshape(-1, *shape)

    def _compress(self, dense: Tensor) -> Rows:
        rows = Rows.of(dense)
        self._entries += len(rows.values)
        if self._entries > _MOST_ENTRIES:
            raise GaveUpError
        return rows

    def _at_image(self, index: int) -> Tensor:
        return forward(self._bounds.network[: index + 1], self._bounds.region.centre).flatten()


def _unstable(bounds: Bounds, index: int) -> Tensor:
    """The positions of a nonlinear node's outputs that may not be linear in its input."""
    rule, (source,), _ = bounds.network[index]
    assert isinstance(rule, Nonlinear)
    if isinstance(bounds.steps[index], Lines):
        unstable = rule.is_unstable(bounds.values[source])
    else:  # Pooling, where an output has several inputs.
        unstable = bounds.values[index].radius > 0
    return unstable.flatten().nonzero()[:, 0]


def _range(
    problem: Problem, coefficients: Tensor, steps: int, deadline: Deadline
) -> tuple[Tensor, Tensor]:
    """Tuned bounds below and above each column's linear function of the variables."""
    objective = torch.cat([coefficients, -coefficients], 1)
    domains = whole(problem, objective, torch.zeros_like(objective[0]))
    domains = tune(problem, domains, deadline, steps=steps, rate=1.0)
    value, _ = bound(problem, domains)
    least, negated_most = value.chunk(2)
    return least, -negated_most
