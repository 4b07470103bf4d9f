"""The attacks that this package builds, which remember how, so that they can be built again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import optree
from torch import Tensor

from ..searches import RIGHT_CALL, Attack, Score, checked_call
from ..threats import ThreatModel, check_box
from ..tree.types import Key


class BuiltinAttack:
    """An attack that `factory(threat, **options)` built. It checks each call.

    Args:
        random_start: The options that would give it a random start, if it has none.
        keeps_to_box: It needs images that lie in the box.
    """

    def __init__(
        self,
        run: Attack,
        factory: Callable[..., Attack],
        threat: ThreatModel,
        options: dict[str, Any],
        *,
        random_start: dict[str, Any] | None = None,
        keeps_to_box: bool = True,
    ) -> None:
        if not hasattr(threat, "project"):
            raise TypeError(
                f"An attack is built from a threat model, such as attacks.linf(8 / 255), but got "
                f"{type(threat).__name__}. {RIGHT_CALL}"
            )
        self.run = run
        self.factory = factory
        self.threat = threat
        self.options = options
        self.random_start = random_start
        self.keeps_to_box = keeps_to_box

    def __call__(self, score: Score, x: Tensor, key: Key | int | None = None) -> Tensor:
        check = partial(check_box, self.threat) if self.keeps_to_box else None
        return checked_call(self.run, score, x, key, check_images=check)

    @property
    def __name__(self) -> str:
        return self.factory.__name__

    def with_random_start(self) -> Attack:
        if self.random_start is None:
            return self
        return self.factory(self.threat, **{**self.options, **self.random_start})

    def with_threat(self, old: ThreatModel, new: ThreatModel) -> Attack | None:
        return self.factory(new, **self.options) if _same(self.threat, old) else None


def with_random_start(attack: Attack) -> Attack:
    """The attack, started at random if it would start at the clean image.

    A score such as the divergence of TRADES has no gradient there, so nothing would move. An
    attack of your own comes back as it is, unless it has a method of this name.
    """
    method = getattr(attack, "with_random_start", None)
    return attack if method is None else method()


def with_threat(attack: Attack, old: ThreatModel, new: ThreatModel) -> Attack | None:
    """An attack that this package built for `old`, built for `new`. None for any other."""
    method = getattr(attack, "with_threat", None)
    return None if method is None else method(old, new)


def _same(a: ThreatModel, b: ThreatModel) -> bool:
    """Whether two threat models have one class, equal numbers, and the very same tensors."""

    def same_value(u: Any, v: Any) -> bool:
        if isinstance(u, (int, float, str)):
            return isinstance(v, type(u)) and u == v
        return u is v

    attributes: list[Any] = [vars(a), vars(b)]
    values_of_a, structure_of_a = optree.tree_flatten(attributes[0])
    values_of_b, structure_of_b = optree.tree_flatten(attributes[1])
    if type(a) is not type(b) or structure_of_a != structure_of_b:
        return False
    return all(map(same_value, values_of_a, values_of_b))
