"""Square Attack (Andriushchenko et al. 2020): random search, with no gradients."""

from __future__ import annotations

from torch import Tensor

from ..errors import InputError, check_range
from ..searches import Attack, Score, Search, read, run
from ..threats import ThreatModel, project_if_outside
from ..tree.types import Key
from .budget import Budget
from .builtin import BuiltinAttack

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The queries, of 10,000, after which the area of a square halves."""


def square(
    threat: ThreatModel, *, queries: int = 5000, area: float = 0.8, rescale: bool = True
) -> Attack:
    """Change one random square at a time, keep what raises the score, and return the best.

    Images must be N×C×H×W. Unlike in the authors' code, each example draws its own windows,
    and those can reach the last row and column.

    Args:
        area: The share of the image that the first squares cover. It halves nine times.
        rescale: Fit those halvings to `queries`, and not to 10,000. AutoAttack does not.
    """
    check_range("queries", queries, at_least=1)
    check_range("area", area, above=0, at_most=1)

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        search = _search(threat, x, queries, area, rescale)
        state = run(search, lambda _, z: read(score, z, gradient=False), x, key)
        return project_if_outside(threat, state.best, x)

    options = {"queries": queries, "area": area, "rescale": rescale}
    return BuiltinAttack(attack, square, threat, options)


def square_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    return _search(threat, budget.like, budget.steps, area=0.8, rescale=False)


def _search(threat: ThreatModel, like: Tensor, queries: int, area: float, rescale: bool) -> Search:
    if like.ndim != 4:
        raise InputError(f"Square needs images, N×C×H×W, but the shape is {tuple(like.shape)}.")
    areas = []
    for query in range(queries):
        moment = 10000 * query // queries if rescale else query
        halvings = sum(moment > halving for halving in _HALVINGS)
        areas.append(area / 2**halvings)
    return threat.random_search(like, areas)
