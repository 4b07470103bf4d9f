"""Old import paths, until their last users have moved."""

from dataclasses import dataclass

from ._anneal import anneal
from ._combine import worst_of


@dataclass(frozen=True)
class Annealing:
    threats: list
    steps: int
    softened: bool = True

    def __call__(self, score, x, key):
        attack = worst_of([anneal(each, steps=self.steps) for each in self.threats])
        return attack(score.replace(soften=self.softened), x, key)
