"""Several runs or several attacks as one, in which each example keeps its best result."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import random
from ..errors import check_range
from ..rows import where_rows
from ..searches import (
    Attack,
    ModelScore,
    Score,
    checked_call,
    improves,
    lowest_loss,
    none_fooled,
    read,
)
from ..threats import ThreatModel
from ..tree.types import Key
from .builtin import with_random_start, with_threat


def best_of(attack: Attack, *, restarts: int) -> Attack:
    """Run an attack with `restarts` different keys, and keep each example's highest score."""
    check_range("restarts", restarts, at_least=1)
    return _Restarted(attack, restarts)


def worst_of(attacks: Sequence[Attack]) -> Attack:
    """Run every attack. Each example keeps a point that fools the model, or its highest score."""
    return attacks[0] if len(attacks) == 1 else _WorstOf(attacks)


def softens(attack: Attack) -> bool:
    """Whether an attack asks for softened gradients, as a search does with `Move.softening`."""
    return bool(getattr(attack, "softens", False))


class _Restarted:
    __name__ = "restarted"

    def __init__(self, attack: Attack, restarts: int) -> None:
        self.attack = attack
        self.restarts = restarts

    def __call__(self, score: Score, x: Tensor, key: Key | int | None = None) -> Tensor:
        return checked_call(self._run, score, x, key, wraps_attack=True)

    def _run(self, score: Score, x: Tensor, key: Key) -> Tensor:
        best = self.attack(score, x, random.fold(key, 0))
        best_loss = read(score, best, gradient=False).loss
        for restart in range(1, self.restarts):
            z = self.attack(score, x, random.fold(key, restart))
            loss = read(score, z, gradient=False).loss
            best = where_rows(loss > best_loss, z, best)
            best_loss = torch.fmax(loss, best_loss)
        return best

    @property
    def softens(self) -> bool:
        return softens(self.attack)

    def with_random_start(self) -> Attack:
        return _Restarted(with_random_start(self.attack), self.restarts)

    def with_threat(self, old: ThreatModel, new: ThreatModel) -> Attack | None:
        attack = with_threat(self.attack, old, new)
        return None if attack is None else _Restarted(attack, self.restarts)


class _WorstOf:
    __name__ = "worst_of"

    def __init__(self, attacks: Sequence[Attack]) -> None:
        self.attacks = attacks

    def __call__(self, score: Score, x: Tensor, key: Key) -> Tensor:
        best, best_loss, fooled = x, lowest_loss(x), none_fooled(x)
        for attack in self.attacks:
            z = attack(score, x, key)
            if isinstance(score, ModelScore):
                reading = score.read(z, gradient=False)
            else:
                reading = read(score, z, gradient=False)
            better, fooled = improves(reading, best_loss, fooled)
            best = where_rows(better, z, best)
            best_loss = torch.where(better, reading.loss, best_loss)
        return best

    @property
    def softens(self) -> bool:
        return any(softens(attack) for attack in self.attacks)
