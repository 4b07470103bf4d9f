"""Square Attack (Andriushchenko et al. 2020): random search, with no gradients."""

from __future__ import annotations

from torch import Tensor

from ..errors import InputError, check_range
from ..tree.types import Key
from .call import Attack, Built
from .score import Score, read
from .search import Budget, Search, run
from .threat import ThreatModel, settle

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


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
        return settle(threat, run(search, lambda _, z: read(score, z, False), x, key).best, x)

    return Built(attack, square, threat, {"queries": queries, "area": area, "rescale": rescale})


def square_for_training(threat: ThreatModel, *, steps: int = 20) -> Attack:
    return square(threat, queries=steps)


def square_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    return _search(threat, budget.like, budget.steps, 0.8, False)


def _search(threat: ThreatModel, like: Tensor, queries: int, area: float, rescale: bool) -> Search:
    if like.ndim != 4:
        raise InputError(f"Square needs images, N×C×H×W, but the shape is {tuple(like.shape)}.")
    moments = [10000 * i // queries if rescale else i for i in range(queries)]
    return threat.random_search(
        like, [area / 2 ** sum(at > h for h in _HALVINGS) for at in moments]
    )
