"""A traced model: its operations without weights (`Graph`), and with them (`Network`)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tree.types import Weights
from ._rule import Rule, Shape
from ._table import Operand


class Node(NamedTuple):
    """An operation, the indices of the nodes whose values it takes, and its own value's shape."""

    rule: Rule
    inputs: tuple[int, ...]
    shape: Shape


Network = tuple[Node, ...]
"""Nodes in the order in which they run. The first is the image, and the last gives the logits."""


@dataclass(frozen=True)
class Weight:
    """An argument that is one of the model's parameters or buffers."""

    name: str


@dataclass(frozen=True)
class Computed:
    """An argument that the model computes from its weights, as weight normalisation does."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Call:
    """A node without its weights: torch's name for it, and how to `build` its rule."""

    name: str
    build: Callable[..., Rule]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[int, ...]
    shape: Shape

    def bind(self, weights: Weights, dtype: torch.dtype) -> Node:
        args = [_as_type(value_of(each, weights), dtype) for each in self.args]
        kwargs = {k: _as_type(value_of(each, weights), dtype) for k, each in self.kwargs.items()}
        return Node(self.build(*args, **kwargs), self.inputs, self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """What `trace` gives. It takes any number of images, of the traced size, on the traced device.

    Attributes:
        calls: One for each node.
        weights: The parameters and buffers that the model had.
        dtype: The type of the images.
    """

    calls: tuple[Call, ...]
    weights: Weights
    dtype: torch.dtype

    def bind(self, weights: Weights | None = None, dtype: torch.dtype | None = None) -> Network:
        """The network with these weights, differentiable in them, which computes in `dtype`."""
        weights = self.weights if weights is None else weights
        dtype = self.dtype if dtype is None else dtype
        return tuple(call.bind(weights, dtype) for call in self.calls)


def value_of(argument: Any, weights: Weights) -> Any:
    """An argument's value. What the model computes from weights is computed just as it does."""
    if isinstance(argument, Weight):
        return weights[argument.name]
    if isinstance(argument, Computed):
        kwargs = {name: value_of(each, weights) for name, each in argument.kwargs.items()}
        return argument.function(*value_of(argument.args, weights), **kwargs)
    if isinstance(argument, (list, tuple)):
        return tuple(value_of(each, weights) for each in argument)
    return argument


def _as_type(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Operand):
        return Operand(value.index, value.shape, dtype, value.device)
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(dtype)
    return value


def forward(network: Network, x: Tensor) -> Tensor:
    """The logits of the images `x`."""
    values = [x]
    for node in network[1:]:
        values.append(node.rule(*(values[i] for i in node.inputs)))
    return values[-1]
