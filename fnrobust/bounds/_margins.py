"""Lower bounds on the margins f_y - f_k. An image is proved if all of its own are above 0."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from ..threats import ThreatModel
from ._backward import Bounds, lower_bound
from ._forward import Clock, chunk_size, crown, intervals, never, rows_per_chunk
from ._graph import Graph, Network
from ._linear import Convolution, Dense
from ._region import Region, region_of
from ._rule import Nonlinear


def margin_rows(y: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """The rows (N×(K-1)×K) that take each other class's logit from the label's, in their order."""
    columns = torch.arange(classes, device=y.device)
    others = columns[:-1] + (columns[:-1] >= y[:, None])
    return (columns == y[:, None, None]).to(dtype) - (columns == others[..., None]).to(dtype)


def margins(bounds: Bounds, y: Tensor, *, out_of_time: Clock = never) -> Tensor:
    """Lower bounds (N×(K-1)) on the margins against the other classes, in their order.

    The differences of classes are folded into the last layer, and bounded with the range of its
    input. After `crown` they also go back to the image, and the better bound counts.

    Args:
        out_of_time: It is asked between chunks of classes. Those left have the first bound only.
    """
    network = bounds.network
    rows = margin_rows(y, network[-1].shape[0], bounds.region.centre.dtype)
    folded = lower_bound(bounds, rows, stop=_before_last_layer(network))
    needs_steps = any(isinstance(node.rule, Nonlinear) for node in network)
    if needs_steps and not bounds.steps:
        return folded
    size = rows_per_chunk(bounds, len(network) - 1)
    parts: list[Tensor] = []
    for chunk, known in zip(rows.split(size, 1), folded.split(size, 1), strict=True):
        is_late = bool(parts) and out_of_time()
        parts.append(known if is_late else known.maximum(lower_bound(bounds, chunk)))
    return torch.cat(parts, 1)


@torch.no_grad()
def proved_margins(
    graph: Graph,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    *,
    method: Literal["ibp", "crown"] = "crown",
    out_of_time: Clock = never,
) -> Tensor:
    """Lower bounds (N×(K-1), float64) on the margins that the float32 model computes.

    They cover its rounding, and are -inf where anything is not finite. The work is done in chunks.
    """
    network, size = graph.bind(dtype=torch.float64), 1
    if method == "ibp":  # CROWN takes one image at a time, since each has other unstable units.
        last_input = network[_before_last_layer(network)].shape
        folding = network[-1].shape[0] * math.prod(last_input)
        size = chunk_size(max(folding, *(math.prod(node.shape) for node in network)), x.device)
    whole, parts = region_of(threat, x.double()), []
    for first in range(0, len(x), size):
        some = slice(first, first + size)
        region = _part_of(whole, some)
        if method == "ibp":
            bounds = intervals(network, region, rounding=True)
        else:
            bounds = crown(network, region, rounding=True, out_of_time=out_of_time)
        parts.append(margins(bounds, y[some], out_of_time=out_of_time))
    return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf)


def _part_of(region: Region, some: slice) -> Region:
    box = region.box._replace(centre=region.box.centre[some], radius=region.box.radius[some])
    return Region(region.centre[some], box, None if region.radius is None else region.radius[some])


def _before_last_layer(network: Network) -> int:
    """The last node that comes before the last layer, or that is not linear."""
    for index in range(len(network) - 1, 0, -1):
        if isinstance(network[index].rule, Nonlinear):
            return index
        if isinstance(network[index].rule, (Dense, Convolution)):
            return index - 1
    return 0
