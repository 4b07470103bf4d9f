"""The objectives that a configuration can name."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from ._objectives import adversarial, mart, trades


class Named(NamedTuple):
    """A row of `OBJECTIVES`.

    Attributes:
        factory: `factory(attack, *, ...)`, which returns an objective.
        random_start: Its attack has no gradient at the clean image, so it should start elsewhere.
        hard_labels: It cannot follow Mixup or CutMix.
    """

    factory: Callable[..., Any]
    random_start: bool = False
    hard_labels: bool = False

    @property
    def keywords(self) -> frozenset[str]:
        """The options that it takes, such as `beta` or `smoothing`."""
        return frozenset(list(inspect.signature(self.factory).parameters)[1:])


OBJECTIVES = {
    "adversarial": Named(adversarial),
    "trades": Named(trades, random_start=True),
    "mart": Named(mart, hard_labels=True),
}
