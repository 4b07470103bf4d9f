"""Using the factory of a user's objective in a step whose radius changes.

A step builds its attack anew from the radius of the moment. But a user's factory may be slow, as
when it loads a teacher, so it is called only once. It gets a proxy in place of the attack, which
passes everything on to the attack of the step that is running.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import attacks
from ...attacks import Attack
from ...errors import InputError
from ...tree.types import Batch, Key
from .protocols import Forward, Objective


def built_once(factory: Callable[[Attack], Any]) -> Callable[[Attack], Objective]:
    """`factory(attack) -> objective` as a function that is cheap enough to call within a step."""
    proxy = _AttackProxy()
    objective = factory(proxy)
    if not isinstance(objective, Objective):
        raise InputError(
            "The objective's factory must return a training.Objective, but gave "
            f"{type(objective).__name__}."
        )

    def build(attack: Attack) -> Objective:
        return objective._replace(
            prepare=proxy.bind(objective.prepare, attack), loss=proxy.bind(objective.loss, attack)
        )

    return build


class _AttackProxy:
    """Stands for the attack of whichever step is running."""

    def __init__(self) -> None:
        self._attack: Attack | None = None

    def __call__(self, score: Any, x: Tensor, key: Key) -> Tensor:
        return self._current()(score, x, key)

    @property
    def threat(self) -> Any:
        attack: Any = self._current()
        return attack.threat

    def with_random_start(self) -> Attack:
        return attacks.with_random_start(self._current())

    def bind(self, function: Callable[..., Any], attack: Attack) -> Callable[..., Any]:
        """`function`, during whose calls the proxy stands for `attack`."""

        def bound(forward: Forward, batch: Batch, key: Key) -> Any:
            self._attack = attack
            try:
                return function(forward, batch, key)
            finally:
                self._attack = None

        return bound

    def _current(self) -> Attack:
        if self._attack is None:
            raise InputError(
                "The attack follows the radius of each step, so use it, and its threat model, "
                "inside the objective's prepare or loss, and not in the factory itself."
            )
        return self._attack
