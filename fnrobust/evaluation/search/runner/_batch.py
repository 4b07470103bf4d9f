"""What a runner works on: a search with its loss, and a batch of its runs."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from ....goals import MISCLASSIFICATION, Goal, Loss
from ....searches import Move, Search, State, moves_of

_REPEATED = 8  # An update that a search repeats this often is worth compiling and capturing.


class RunBatch(NamedTuple):
    """Runs of a search, side by side. Every tensor has a row for each.

    Attributes:
        gradient_sum: The sum of all their gradients so far, which shows whether those were finite.
    """

    y: Tensor
    target: Tensor | None
    state: State
    gradient_sum: Tensor


class Task:
    """A search, with what it maximises.

    Attributes:
        eot: The passes to average each reading over.
        shared: It serves every batch of a stage, so that compiling and capturing can pay. That is
            so unless the examples have threat models of their own.
    """

    def __init__(
        self,
        search: Search,
        loss: Loss,
        *,
        goal: Goal = MISCLASSIFICATION,
        eot: int = 1,
        shared: bool = True,
    ) -> None:
        self.search = search
        self.loss = loss
        self.goal = goal
        self.eot = eot
        self.shared = shared
        self._counts = Counter(id(move) for move in moves_of(search))

    def repeats(self, move: Move) -> bool:
        """Whether a move's update runs often enough to be compiled and captured."""
        return self.shared and self._counts[id(move)] >= _REPEATED
