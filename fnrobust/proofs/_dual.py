"""A lower bound for each of many domains, and the gradient ascent that raises it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tree
from ..bounds import Interval, Region
from ._deadline import Deadline
from ._layers import Choices, Layer, Relus


@dataclass(frozen=True)
class Problem:
    """A collapsed network, in float64. Each layer depends on the pixels and on earlier layers."""

    region: Region
    layers: tuple[Layer, ...] = ()

    @cached_property
    def centre(self) -> Tensor:
        """That of each variable's range, as a column."""
        pixels = self.region.box.centre.reshape(-1, 1)
        return torch.cat([pixels, *(layer.centre for layer in self.layers)])

    @cached_property
    def radius(self) -> Tensor:
        pixels = self.region.box.radius.reshape(-1, 1)
        return torch.cat([pixels, *(layer.radius for layer in self.layers)])

    @cached_property
    def in_float32(self) -> Problem:
        return Problem(*tree.map(_in_float32, (self.region, self.layers)))

    @property
    def has_relus(self) -> bool:
        return any(isinstance(layer, Relus) for layer in self.layers)

    @property
    def pixels(self) -> int:
        return self.region.centre.numel()

    @property
    def units(self) -> int:
        return len(self.radius) - self.pixels

    @property
    def batch_size(self) -> int:
        """How many domains to tune at once. On a CPU they should stay cached."""
        return 32 if self.radius.device.type == "cpu" else 256

    def least_over_pixels(self, coefficients: Tensor) -> Tensor:
        """The minimum of each column's linear function of the pixels' variables."""
        centre, box, radius = self.region
        if radius is None:
            return -box.radius.flatten() @ coefficients.abs()
        centred = Region(centre - box.centre, Interval(0 * box.centre, box.radius), radius)
        return centred.minimum(coefficients.T.reshape(1, -1, *centre.shape[1:]))[0]

    def by_layer(self, units: Tensor) -> tuple[Tensor, ...]:
        """Cut a tensor with a row for each unit into one for each layer."""
        return units.split([len(layer.centre) for layer in self.layers]) if self.layers else ()

    def images_at(self, variables: Tensor) -> Tensor:
        """The image (N×C×H×W) for each column of values."""
        centre = self.region.box.centre
        return centre + variables[: self.pixels].T.reshape(-1, *centre.shape[1:])


class Domains(NamedTuple):
    """In each column, a linear function to bound, the splits under which to bound it, and how.

    Attributes:
        objective: The function's coefficient on each variable.
        offset: Its constant.
        sides: 1 where a unit is on, -1 where it is off, and 0 where it is not split.
        point: In [-1, 1] for each variable, the point of the box at which the cuts are tight.
    """

    objective: Tensor
    offset: Tensor
    sides: Tensor
    choices: Choices
    point: Tensor

    @property
    def size(self) -> int:
        return len(self.offset)

    def take(self, columns: Tensor | slice) -> Domains:
        return tree.map(lambda each: each[..., columns], self)

    def join(self, other: Domains) -> Domains:
        return tree.map(lambda ours, theirs: torch.cat([ours, theirs], -1), self, other)


def whole(problem: Problem, objective: Tensor, offset: Tensor) -> Domains:
    """Domains without splits, with choices from which to start."""
    zeros = objective.new_zeros(problem.units, len(offset), dtype=torch.float32)
    # Cuts use the corners of the box, and an L2 ball is far from those.
    cut = zeros + (0.5 if problem.region.radius is None else 0.0)
    point = torch.zeros_like(objective, dtype=torch.float32)
    return Domains(objective, offset, zeros, Choices(zeros + 0.5, cut, zeros), point)


def bound(problem: Problem, domains: Domains) -> tuple[Tensor, Tensor]:
    """Each domain's sound lower bound, in float64, and what splitting each unit may gain.

    A bound that is not finite becomes -inf. The gain is negative if the unit cannot be split.
    """
    value, weights = _backward(problem, tree.map(Tensor.double, domains))
    parts = zip(problem.layers, weights, problem.by_layer(domains.sides), strict=True)
    gains = [layer.gains(on_layer, sides) for layer, on_layer, sides in parts]
    value = value.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    return value, torch.cat(gains) if gains else domains.sides


@torch.no_grad()
def tune(
    problem: Problem, domains: Domains, deadline: Deadline, *, steps: int, rate: float
) -> Domains:
    """Raise the bounds with Adam, in float32, at a rate that falls to 0."""
    if not problem.has_relus:
        return domains
    choices, point = tree.map(_as_parameter, (domains.choices, domains.point))
    rough = tree.map(_in_float32, domains)._replace(choices=choices, point=point)
    adam = torch.optim.Adam([*choices, point], betas=(0.5, 0.9), maximize=True, fused=True)
    for step in range(steps):
        if deadline.has_passed():
            break
        adam.zero_grad()
        with torch.enable_grad():
            value, _ = _backward(problem.in_float32, rough)
            value.sum().backward()
        adam.param_groups[0]["lr"] = rate * (1 - step / steps)
        adam.step()
        choices.slope.clamp_(0, 1)
        choices.cut.clamp_(0, 1)
        choices.multiplier.clamp_(min=0)
        point.clamp_(-1, 1)
    return domains._replace(choices=tree.map(Tensor.detach, choices), point=point.detach())


def _backward(problem: Problem, domains: Domains) -> tuple[Tensor, list[Tensor]]:
    """Replace each layer by its linear bounds, from the last, until only the pixels are left.

    Returns:
        The bounds, and the coefficients that each layer's outputs had.
    """
    coefficients, value, point = domains.objective, domains.offset, domains.point
    sides, choices = problem.by_layer(domains.sides), [*map(problem.by_layer, domains.choices)]
    on_layers: list[Tensor] = []
    for i, layer in reversed(list(enumerate(problem.layers))):
        earlier = len(coefficients) - len(layer.centre)
        coefficients, weights = coefficients.split([earlier, len(layer.centre)])
        point, chosen = point[:earlier], Choices(*(each[i] for each in choices))
        radius = problem.radius[:earlier]
        more, constant = layer.substitute(weights, sides[i], chosen, point, radius)
        coefficients = coefficients + more
        value = value + constant - layer.centre[:, 0] @ weights
        on_layers.insert(0, weights)
    return value + problem.least_over_pixels(coefficients), on_layers


def _in_float32(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _as_parameter(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).requires_grad_()
