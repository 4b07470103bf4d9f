"""Several threat models at once: taking turns in training, and the worst of them in validation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..tree import Scalar
from ..tree.types import Key
from .call import Attack
from .rows import pick
from .score import ModelScore, Score, read
from .search import improves
from .threat import ThreatModel


@dataclass(frozen=True)
class Alternating(ThreatModel):
    """Whichever of several threat models has its turn.

    The turn is a tensor, so one compiled step serves them all, at the cost of one attack.

    Attributes:
        eps: The radius of the first. The others keep their proportion to it.
        members: For each, a function from a radius to the threat model, and that proportion.
        turn: A place in `members`.
    """

    members: tuple[tuple[Callable[[Any], ThreatModel], float], ...]
    turn: Scalar

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return self._chosen(lambda threat, _: threat.project(z, x))

    def ascend(self, grad: Tensor) -> Tensor:
        return self._chosen(lambda threat, scale: threat.ascend(grad) * scale)

    def size(self, delta: Tensor) -> Tensor:
        return self._chosen(lambda threat, scale: threat.size(delta) / scale)

    def sample(self, key: Key, x: Tensor) -> Tensor:
        return self._chosen(lambda threat, _: threat.sample(key, x))

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        return self._chosen(lambda threat, _: threat.noise_like(key, x))

    def _chosen(self, method: Callable[[ThreatModel, float], Tensor]) -> Tensor:
        def of(build: Callable[[Any], ThreatModel], scale: float) -> Tensor:
            return method(build(self.eps * scale), scale)

        if not isinstance(self.turn, Tensor):
            return of(*self.members[int(self.turn)])
        chosen = of(*self.members[0])
        for place, member in enumerate(self.members[1:], 1):
            chosen = torch.where(self.turn == place, of(*member), chosen)
        return chosen


def worst_of(attacks: Sequence[Attack]) -> Attack:
    """Run every attack. Each example keeps a point that fools the model, or its highest score."""

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        best, best_loss = x, x.new_full(x.shape[:1], -torch.inf)
        fooled = torch.zeros_like(best_loss, dtype=torch.bool)
        for each in attacks:
            z = each(score, x, key)
            found = score.read(z, False) if isinstance(score, ModelScore) else read(score, z, False)
            better, fooled = improves(found, best_loss, fooled)
            best, best_loss = pick(better, z, best), torch.where(better, found.loss, best_loss)
        return best

    return attack


def split_threats(threats: str | Sequence[Any]) -> list[Any]:
    """The entries of a list such as "linf:8/255,l2:0.5", with each text as a name and a radius."""
    entries = threats.split(",") if isinstance(threats, str) else threats
    if not isinstance(entries, Sequence):
        raise InputError('threats must be a list, or text such as "linf:8/255,l2:0.5".')
    found = [_split(each) if isinstance(each, str) else each for each in entries if each != ""]
    if not found:
        raise InputError("--threats names no threat model. Write it like linf:8/255,l2:0.5.")
    return found


def _split(text: str) -> tuple[str, str]:
    name, _, radius = (part.strip() for part in text.rpartition(":"))
    if not name or not radius or radius.isidentifier():
        raise InputError(f"Write each threat model as NORM:RADIUS, like l2:0.5, and not {text!r}.")
    return name, radius
