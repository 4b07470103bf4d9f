"""The exact minimum of a small domain's relaxation, which gradient ascent only approaches."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ._deadline import Deadline
from ._dual import Domains, Problem
from ._layers import Relus

_MOST_ENTRIES = 2**19
_PENALTY = 1e6


def is_small(problem: Problem) -> bool:
    only_relus = all(isinstance(layer, Relus) for layer in problem.layers)
    return only_relus and problem.units * len(problem.radius) <= _MOST_ENTRIES


def solve(problem: Problem, domain: Domains, deadline: Deadline) -> tuple[bool, Tensor]:
    """Whether one domain's objective is proved to be positive, and the image where it is least.

    Constraints may be broken at a high price, so an empty domain has a high minimum. The solver is
    not trusted: it only suggests multipliers, and any that are not negative give a lower bound.
    """
    from scipy import optimize

    matrix, limits = (each.cpu().numpy() for each in _constraints(problem, domain.sides))
    objective, radius = domain.objective[:, 0].cpu().numpy(), problem.radius[:, 0].cpu().numpy()
    result = optimize.linprog(
        np.append(objective, _PENALTY),
        np.column_stack([matrix, -np.ones(len(matrix))]),
        limits,
        bounds=[*zip(-radius, radius, strict=True), (0, None)],
        options={"time_limit": deadline.seconds_left()},
    )
    if not result.success:
        return False, problem.region.centre
    multipliers = np.maximum(-result.ineqlin.marginals, 0)
    least = -np.abs(objective + multipliers @ matrix) @ radius - multipliers @ limits
    image = problem.images_at(problem.radius.new_tensor(result.x[:, None]))
    return bool(0 < float(domain.offset) + least < np.inf), image


def _constraints(problem: Problem, sides: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix and limits, with matrix·v ≤ limits throughout the domain.

    Each output h is at least z, and at most its chord, or z if it is on, or 0 if it is off. Its
    range says that it is at least 0.
    """
    width, earlier = len(problem.radius), problem.pixels
    matrices, limits = [problem.radius.new_zeros(0, width)], [problem.radius[:0]]
    for layer, side in zip(problem.layers, problem.by_layer(sides), strict=True):
        assert isinstance(layer, Relus)
        count = len(layer.centre)
        identity = torch.eye(count, dtype=torch.float64, device=sides.device)
        z = F.pad((layer.matrix.T @ identity).T, (0, width - earlier))
        h = F.pad(identity, (earlier, width - earlier - count))
        slope, intercept = layer.chord
        slope, intercept = torch.where(side == 0, slope, side.relu()), intercept * (side == 0)
        matrices += [z - h, h - slope * z]
        limits.append(layer.centre - layer.bias + layer.slack)
        limits.append(slope * (layer.bias + layer.slack) + intercept - layer.centre)
        earlier += count
    return torch.cat(matrices), torch.cat(limits)[:, 0]
