"""The weights that could be a run's result: its best epoch's and its last, live and averaged."""

import math
from typing import NamedTuple

from ..models.weights.files import split_ema
from ..training import State
from ..tree.types import Weights
from ._plan import Plan
from .experiment import ROBUST_CRITERIA, Row
from .history import PREFIXES, score_of

Tensors = tuple[Weights, Weights]
"""A model's parameters and its buffers."""


class Candidate(NamedTuple):
    """One set of weights.

    Attributes:
        row: That of its epoch.
        weights: "live" or "ema".
    """

    row: Row
    weights: str
    tensors: Tensors

    def figure(self, name: str) -> float | None:
        """Its score in its epoch's validation, by some criterion."""
        return score_of(self.row, name, PREFIXES[self.weights])


def weights_of(state: State) -> dict[str, Tensors]:
    """A state's "live" weights, and its "ema" weights if it has them."""
    live = {"live": (state.params, state.buffers)}
    return live if state.ema is None else {**live, "ema": (state.ema[0], state.ema[1])}


def candidates_of(
    plan: Plan, state: State, last: Row, earlier: Row | None, stored: Weights | None
) -> list[Candidate]:
    """The candidates, with the one that the epochs' validation favours first.

    Where robust accuracy does not select the best, that one is the only candidate.

    Args:
        last: The row of the epoch that ends with `state`.
        earlier: The best row before it.
        stored: The tensors in the checkpoint of that row.
    """
    assert plan.validator is not None
    criterion, now = plan.validator.validation.criterion, weights_of(state)
    found = [Candidate(last, kind, tensors) for kind, tensors in now.items()]
    if earlier is not None and stored is not None:
        held = dict(zip(PREFIXES, split_ema(stored), strict=True))
        for kind, tensors in now.items():
            found.append(Candidate(earlier, kind, _replaced(tensors, held[kind] or {})))

    def rank(candidate: Candidate) -> tuple[float, int, bool]:
        score = candidate.figure(criterion)
        if score is None:
            return -math.inf, candidate.row["epoch"], candidate.weights == "ema"
        return score, candidate.row["epoch"], candidate.weights == "live"

    found.sort(key=rank, reverse=True)
    if criterion not in ROBUST_CRITERIA:
        return found[:1]
    of_the_last = [candidate for candidate in found if candidate.row is last]
    of_the_earlier = [candidate for candidate in found if candidate.row is not last]
    # Where the last epoch is the best, the former best stays in case that figure is overrated.
    return of_the_last + of_the_earlier[:1] if found[0].row is last else found


def _replaced(tensors: Tensors, stored: Weights) -> Tensors:
    """The stored values of some tensors. A checkpoint leaves out only those that never change."""
    params, buffers = (
        {name: stored.get(name, tensor) for name, tensor in part.items()} for part in tensors
    )
    return params, buffers
