"""One attack of a suite, as a user writes it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...attacks.table import ATTACKS, AttackKind
from ...errors import InputError, check_range, choose
from ...goals import LOSSES, Loss
from ...plugins import is_factory
from ...searches import Attack, Search
from ...threats import ThreatModel

_OWN = AttackKind("An attack of the user's own", family="", steps=0)


@dataclass(frozen=True)
class Stage:
    """One attack of a custom suite. What is left unset is as in AutoAttack's custom version.

    Attributes:
        attack: A name, such as "pgd", "apgd-ce", "apgd-dlr", "apgd-t", "anneal", "fab", "fab-t"
            or "square"; `FILE.py:FACTORY`; an `attacks.Search`; or a function
            `attack(score, x, key)`, which gets an `attacks.ModelScore` and a key for each example.
        steps: Iterations, or Square's queries.
        restarts: Runs from different random starts, for each target.
        targets: How many of the goal's targets, as a rule the likeliest wrong classes, to aim at in
            turn; 0 for none.
        loss: "ce", "dlr", "margin", or a function `loss(logits, y)` that gives a number for each
            example. With targets it is called as `loss(logits, y, target)`.
        eot: Passes to average over, for a randomised model.
        large_radii: For APGD under L1, run at three and two times the radius first.
        name: What reports call an attack of your own.
        build: In place of `attack`, a function from the threat model to an attack, a search or a
            stage. It is called for each radius, and for each batch if examples differ in theirs.
    """

    attack: str | Attack | None = None
    _: KW_ONLY
    steps: int | None = None
    restarts: int | None = None
    targets: int | None = None
    loss: str | Loss | None = None
    eot: int = 1
    large_radii: bool = False
    name: str | None = None
    build: Callable[[ThreatModel], Any] | None = None

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("restarts", 1), ("targets", 0), ("eot", 1)):
            check_range(name, getattr(self, name), at_least=least)
        if isinstance(self.loss, str):
            choose("loss", self.loss, LOSSES)
        if self.build is not None and self.attack is not None:
            raise InputError("A stage takes an attack, or a function that builds one, not both.")
        if self.build is not None or (isinstance(self.attack, str) and is_factory(self.attack)):
            return  # The rest is checked once it is built.
        if not (isinstance(self.attack, str) or callable(self.attack)):
            raise InputError(f"An attack must be a name or a function, but is {self.attack!r}.")
        kind = kind_of(self.attack)
        if kind is _OWN and self.steps is not None:
            raise InputError("steps cannot act on an attack of your own. Set them in it.")
        if kind is _OWN and self.eot != 1 and not isinstance(self.attack, Search):
            raise InputError("eot cannot act on an attack that is a function. Set it in that.")
        if kind.family == "boundary" and str(self.loss or "margin").lower() != "margin":
            raise InputError(f"FAB works on the margin, and cannot use the loss {self.loss!r}.")
        if self.large_radii and not kind.large_radii:
            raise InputError("large_radii is a schedule of APGD, and acts on no other attack.")


def kind_of(attack: Any) -> AttackKind:
    """The row of a named attack, or the one that stands for any attack of the user's own."""
    return choose("attack", attack, ATTACKS) if isinstance(attack, str) else _OWN
