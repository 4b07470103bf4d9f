"""Tiles of a map, each with the small part of the network on which it depends.

A unit of a convolutional network sees only a patch of the image. So its bounds are the same in the
network that runs on a crop around that patch, where they cost far less.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ._backward import Bounds
from ._graph import Network
from ._interval import Interval
from ._region import Region
from ._rule import Nonlinear

_SIDE = 4


class Tile(NamedTuple):
    """Some entries of a node.

    Attributes:
        bounds: Those of the cropped network. A backward pass may start only from these entries.
        inner: Their positions in the node's flattened value there.
        outer: Their positions in the whole network.
    """

    bounds: Bounds
    inner: Tensor
    outer: Tensor


class _Trim(NamedTuple):
    """How many rows or columns to take off each side of a map."""

    top: int
    bottom: int
    left: int
    right: int

    def of(self, x: Tensor, zoom: int = 1) -> Tensor:
        top, bottom, left, right = (zoom * side for side in self)
        return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


def tiles(bounds: Bounds, index: int) -> Iterator[Tile]:
    """Tiles that cover a node. There is only one if cropping cannot be done, or would not help."""
    shape = bounds.network[index].shape
    positions = torch.arange(math.prod(shape), device=bounds.region.centre.device)
    zooms, margin = _ancestry(bounds.network, index)
    if not zooms or len(shape) != 3 or max(shape[1:]) <= _SIDE + 2 * margin:
        yield Tile(bounds, positions, positions)
        return
    _, height, width = shape
    for top, left in itertools.product(range(0, height, _SIDE), range(0, width, _SIDE)):
        to_tile = _Trim(top, max(height - top - _SIDE, 0), left, max(width - left - _SIDE, 0))
        to_crop = _Trim(*(max(side - margin, 0) for side in to_tile))
        outer = to_tile.of(positions.view(shape)).flatten()
        inner = torch.searchsorted(to_crop.of(positions.view(shape)).flatten(), outer)
        yield Tile(_cropped(bounds, zooms, to_crop), inner, outer)


def _ancestry(network: Network, index: int) -> tuple[dict[int, int], int]:
    """The nodes on which a node depends, or none unless all of them slide over their maps.

    Returns:
        For each, how many of its rows there are to one row of that node. And how many rows of that
        node, from the edge of a crop, may see padding where the whole map has values.
    """
    zooms, margin = {index: 1}, 0.0
    for i in range(index, 0, -1):
        if i not in zooms:
            continue
        rule, inputs, _ = network[i]
        sliding = rule.sliding()
        if sliding is None or network[inputs[0]].shape[1:] != network[inputs[-1]].shape[1:]:
            return {}, 0
        zoom = zooms[i] * sliding.stride
        if any(zooms.setdefault(source, zoom) != zoom for source in inputs):
            return {}, 0
        margin += sliding.padding / zoom
    return zooms, math.ceil(margin)


def _cropped(bounds: Bounds, zooms: dict[int, int], trim: _Trim) -> Bounds:
    network, values, slack = list(bounds.network), list(bounds.values), list(bounds.slack)
    steps = {}
    for i in sorted(zooms):
        rule, inputs, _ = network[i]
        values[i] = Interval(*(trim.of(each, zooms[i]) for each in values[i]))
        network[i] = network[i]._replace(shape=tuple(values[i].centre.shape[1:]))
        if (error := slack[i]) is not None:
            slack[i] = trim.of(error, zooms[i])
        if isinstance(rule, Nonlinear):
            steps[i] = rule.relax(values[inputs[0]])
    centre, box, radius = bounds.region
    box = Interval(*(trim.of(each, zooms[0]) for each in box))
    region = Region(trim.of(centre, zooms[0]), box, radius)
    return Bounds(tuple(network), region, tuple(values), tuple(slack), steps)
