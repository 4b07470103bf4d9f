"""The backward pass, which bounds linear functions of a node's value (Zhang et al. 2018)."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..torch_internals.tracing import replaceable
from ._graph import Network
from ._interval import Interval, dot
from ._nonlinear import Relu
from ._region import Region
from ._rule import Linear, Step


@replaceable
class Bounds(NamedTuple):
    """What is known of a network's values, over a region of N images.

    Attributes:
        values: The range of each node's value, slack included.
        slack: How far float32 can miss each node's exact result, or None.
        steps: By index, the linear bounds of the nonlinear nodes. `intervals` gives none.
    """

    network: Network
    region: Region
    values: tuple[Interval, ...]
    slack: tuple[Tensor | None, ...]
    steps: dict[int, Step]


class LinearBound(NamedTuple):
    """R functions for each of N images: Σ coefficients[i]·(the value of node i) + constant."""

    coefficients: dict[int, Tensor]
    constant: Tensor


def backward(bounds: Bounds, rows: Tensor, start: int = -1, stop: int = 0) -> LinearBound:
    """Linear functions of the nodes up to `stop` that lie below `rows`·(the value of `start`).

    Args:
        rows: N×R×the shape of node `start`.
    """
    network, start = bounds.network, start % len(bounds.network)
    coefficients, constant = {start: rows}, rows.new_zeros(rows.shape[:2])
    for index in range(start, stop, -1):
        if index not in coefficients:
            continue
        node, slack, on_output = network[index], bounds.slack[index], coefficients.pop(index)
        if slack is not None:
            constant = constant - dot(on_output.abs(), slack)
        if isinstance(node.rule, Linear):
            if node.rule.offset is not None:
                constant = constant + dot(on_output, node.rule.offset)
            sources = [network[i].shape for i in node.inputs]
            flat = node.rule.transposed(on_output.flatten(0, 1), *sources)
            on_inputs = [each.unflatten(0, rows.shape[:2]) for each in flat]
        else:
            on_input, intercept = bounds.steps[index](on_output)
            on_inputs, constant = [on_input], constant + intercept
        for i, each in zip(node.inputs, on_inputs, strict=True):
            coefficients[i] = coefficients[i] + each if i in coefficients else each
    return LinearBound(coefficients, constant)


def lower_bound(bounds: Bounds, rows: Tensor, start: int = -1, stop: int = 0) -> Tensor:
    """A lower bound (N×R) on `rows`·(the value of node `start`), by `backward`."""
    coefficients, bound = backward(bounds, rows, start, stop)
    for index, each in coefficients.items():
        least = bounds.values[index].minimum(each) if index else _on_image(bounds, each)
        bound = bound + least
    return bound


def _on_image(bounds: Bounds, rows: Tensor) -> Tensor:
    least, slack = bounds.region.minimum(rows), bounds.slack[0]
    return least if slack is None else least - dot(rows.abs(), slack)


def relu_inputs(bounds: Bounds) -> dict[int, Interval]:
    """The range of each ReLU's input, by the ReLU's index."""
    return {
        index: bounds.values[node.inputs[0]]
        for index, node in enumerate(bounds.network)
        if isinstance(node.rule, Relu)
    }
