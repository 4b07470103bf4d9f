"""The objectives that a configuration can name, and the way in for a user's own."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from .basic import adversarial, mart, trades
from .factory import built_once  # noqa: F401
from .fare import fare
from .one_step import fgsm_pgi, free, nuat


class Named(NamedTuple):
    """A row of `OBJECTIVES`.

    Attributes:
        factory: `factory(attack, *, ...)`, which returns an objective.
        random_start: Its attack has no gradient at the clean image, so it should start elsewhere.
        hard_labels: It cannot follow Mixup or CutMix.
        own_step: Its attack is a step of its own. The factory takes the threat model in place of
            an attack, and `step_size`.
        unlabelled: It trains the encoder alone, and reads no labels.
    """

    factory: Callable[..., Any]
    random_start: bool = False
    hard_labels: bool = False
    own_step: bool = False
    unlabelled: bool = False

    @property
    def keywords(self) -> frozenset[str]:
        """The options that it takes, such as `beta` or `smoothing`."""
        return frozenset(list(inspect.signature(self.factory).parameters)[1:])


OBJECTIVES = {
    "adversarial": Named(adversarial),
    "trades": Named(trades, random_start=True),
    "mart": Named(mart, hard_labels=True),
    "fgsm-pgi": Named(fgsm_pgi, own_step=True),
    "nuat": Named(nuat, own_step=True),
    "free": Named(free, own_step=True),
    "fare": Named(fare, random_start=True, unlabelled=True),
}


def is_unlabelled(name: str) -> bool:
    return name in OBJECTIVES and OBJECTIVES[name].unlabelled
