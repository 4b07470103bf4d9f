"""Several threat models at once: reading a list of them, and taking turns in training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..tree import Scalar
from ..tree.types import Key
from ._threat_model import ThreatModel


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
        return self._of_current(lambda threat, _: threat.project(z, x))

    def ascend(self, grad: Tensor) -> Tensor:
        return self._of_current(lambda threat, scale: threat.ascend(grad) * scale)

    def size(self, delta: Tensor) -> Tensor:
        return self._of_current(lambda threat, scale: threat.size(delta) / scale)

    def sample(self, key: Key, x: Tensor) -> Tensor:
        return self._of_current(lambda threat, _: threat.sample(key, x))

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        return self._of_current(lambda threat, _: threat.noise_like(key, x))

    def _of_current(self, method: Callable[[ThreatModel, float], Tensor]) -> Tensor:
        """`method(threat, proportion)` for the member that has its turn."""

        def of(build: Callable[[Any], ThreatModel], scale: float) -> Tensor:
            return method(build(self.eps * scale), scale)

        if not isinstance(self.turn, Tensor):
            return of(*self.members[int(self.turn)])
        chosen = of(*self.members[0])
        for place, member in enumerate(self.members[1:], 1):
            chosen = torch.where(self.turn == place, of(*member), chosen)
        return chosen


def split_threats(threats: str | Sequence[Any]) -> list[Any]:
    """The entries of a list such as "linf:8/255,l2:0.5", with each text as a name and a radius."""
    entries = threats.split(",") if isinstance(threats, str) else threats
    if not isinstance(entries, Sequence):
        raise InputError('threats must be a list, or text such as "linf:8/255,l2:0.5".')
    found = [
        _name_and_radius(each) if isinstance(each, str) else each for each in entries if each != ""
    ]
    if not found:
        raise InputError("--threats names no threat model. Write it like linf:8/255,l2:0.5.")
    return found


def _name_and_radius(text: str) -> tuple[str, str]:
    name, _, radius = (part.strip() for part in text.rpartition(":"))
    if not name or not radius or radius.isidentifier():
        raise InputError(f"Write each threat model as NORM:RADIUS, like l2:0.5, and not {text!r}.")
    return name, radius
