"""The objectives that a configuration can name, and the way in for a user's own."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from ...attacks import Attack
from ...errors import InputError
from .basic import adversarial, mart, trades
from .fare import fare
from .one_step import fgsm_pgi, free, nuat
from .protocols import LateAttack, Objective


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


def built_once(factory: Callable[[Attack], Any]) -> Callable[[Attack], Any]:
    """`factory(attack) -> objective` as a function that is cheap enough to call within a step.

    A step builds its attack anew from the radius of the moment. The factory may load a teacher,
    so it is run only now, with a stand-in that passes each call on to the step's attack.
    """
    late = LateAttack()
    objective: Any = factory(late)
    if not isinstance(objective, Objective):
        raise InputError(
            "The objective's factory must return a training.Objective, "
            f"but gave {type(objective).__name__}."
        )

    def build(attack: Attack) -> Any:
        bound = late.bound(objective.prepare, attack), late.bound(objective.loss, attack)
        return type(objective)(*bound, *objective[2:])

    return build
