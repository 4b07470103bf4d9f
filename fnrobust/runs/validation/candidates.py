"""The weights that could be a run's result: its best epoch's and its last, live and averaged."""

import math
from typing import NamedTuple

from ...models.weights.files import split_ema
from ...training import State
from ...tree.types import Weights
from ..experiment import ROBUST_CRITERIA, Row
from ..history import PREFIXES, score_of
from .weights import Tensors, weights_of


class Candidate(NamedTuple):
    """One set of weights.

    Attributes:
        row: That of its epoch.
        weights: "live" or "ema".
    """

    row: Row
    weights: str
    tensors: Tensors

    def validation_score(self, criterion: str) -> float | None:
        """Its score in its epoch's validation."""
        return score_of(self.row, criterion, PREFIXES[self.weights])


def candidates_of(
    criterion: str, state: State, last_row: Row, best_row: Row | None, best_tensors: Weights | None
) -> list[Candidate]:
    """The candidates, with the highest validation score first.

    Where robust accuracy does not select the best, that first one is the only candidate.

    Args:
        last_row: That of the epoch that ends with `state`.
        best_row: That of the best epoch before it.
        best_tensors: Those in the checkpoint of that epoch.
    """
    current = weights_of(state)
    candidates = [Candidate(last_row, kind, tensors) for kind, tensors in current.items()]
    if best_row is not None and best_tensors is not None:
        live, averaged = split_ema(best_tensors)
        stored = {"live": live, "ema": averaged or {}}
        for kind, tensors in current.items():
            candidates.append(Candidate(best_row, kind, _with_values(tensors, stored[kind])))

    def rank(candidate: Candidate) -> tuple[float, int, bool]:
        """Of equal scores the later and then the live weights win. With none, the averaged do."""
        score = candidate.validation_score(criterion)
        if score is None:
            return -math.inf, candidate.row["epoch"], candidate.weights == "ema"
        return score, candidate.row["epoch"], candidate.weights == "live"

    candidates.sort(key=rank, reverse=True)
    if criterion not in ROBUST_CRITERIA:
        return candidates[:1]
    if candidates[0].row is not last_row:
        return candidates
    # The last epoch is the best. One earlier candidate stays, in case that score is too high.
    last = [candidate for candidate in candidates if candidate.row is last_row]
    earlier = [candidate for candidate in candidates if candidate.row is not last_row]
    return last + earlier[:1]


def _with_values(tensors: Tensors, stored: Weights) -> Tensors:
    """The stored values of some tensors. A checkpoint leaves out only those that never change."""
    params, buffers = tensors
    return (
        {name: stored.get(name, tensor) for name, tensor in params.items()},
        {name: stored.get(name, tensor) for name, tensor in buffers.items()},
    )
