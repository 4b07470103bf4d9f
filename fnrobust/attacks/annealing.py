"""The short attack with which a run validates each epoch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from ..tree.types import Key
from ._greedy import greedy_for_evaluation
from .anneal import anneal_for_evaluation
from .pixels import Pixels
from .score import Score
from .search import Budget, Move, Search
from .threat import ThreatModel
from .union import worst_of


@dataclass(frozen=True)
class Annealing:
    """The annealed search that suits each threat model, and the worst of their results.

    In a few steps it finds much that PGD misses where gradients mislead: under l0 and patches,
    and on a model that has overfitted to one step.

    Attributes:
        softened: Take gradients that see past the model's kinks. See `can_soften`.
    """

    threats: Sequence[ThreatModel]
    steps: int
    softened: bool = True

    def __call__(self, score: Score, x: Tensor, key: Key) -> Tensor:
        searches = [self._search(threat, x) for threat in self.threats]
        attack = searches[0] if len(searches) == 1 else worst_of(searches)
        return attack(score, x, key)

    def _search(self, threat: ThreatModel, x: Tensor) -> Search:
        budget = Budget(x, self.steps, classes=0)
        if isinstance(threat, Pixels):
            return greedy_for_evaluation(threat, budget)
        search = anneal_for_evaluation(threat, budget)
        if self.softened:
            return search
        plain = [Move(move.update, move.gradient) for move in cast(list[Move], search.iterations)]
        return search._replace(iterations=plain)
