"""One attack of a suite, and its budget."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...attacks import ATTACKS, LOSSES, Attack, Search, ThreatModel
from ...attacks.builtin import BuiltinAttack as Built
from ...attacks.builtin import with_threat as rebuilt
from ...attacks.score import Loss
from ...attacks.search import Budget, completed
from ...attacks.shrinking import shrinking
from ...attacks.table import NEAREST, AttackKind
from ...errors import InputError, check_range, choose
from ...plugins import call_factory, is_factory
from ...words import counted, plural

_OWN = AttackKind("An attack of the user's own", family="", steps=0)
_PACKAGED = "attack"


@dataclass(frozen=True)
class Stage:
    """One attack of a custom suite. What is left unset is as in AutoAttack's custom version.

    Attributes:
        attack: A name, such as "pgd", "apgd-ce", "apgd-dlr", "apgd-t", "anneal", "fab", "fab-t"
            or "square"; `FILE.py:FACTORY`; an `attacks.Search`; or a function
            `attack(score, x, key)`, which gets an `attacks.ModelScore` and a key for each example.
        steps: Iterations, or Square's queries.
        restarts: Runs from different random starts, for each target.
        targets: How many of the likeliest wrong classes to aim at in turn; 0 for none.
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
        kind = _kind(self.attack)
        if kind is _OWN and self.steps is not None:
            raise InputError("steps cannot act on an attack of your own. Set them in it.")
        if kind is _OWN and self.eot != 1 and not isinstance(self.attack, Search):
            raise InputError("eot cannot act on an attack that is a function. Set it in that.")
        if kind.family == "boundary" and str(self.loss or "margin").lower() != "margin":
            raise InputError(f"FAB works on the margin, and cannot use the loss {self.loss!r}.")
        if self.large_radii and not kind.large_radii:
            raise InputError("large_radii is a schedule of APGD, and acts on no other attack.")


def searches() -> dict[str, AttackKind]:
    """The named attacks that an evaluation can run."""
    return {name: kind for name, kind in ATTACKS.items() if kind.search is not None}


def _kind(attack: Any) -> AttackKind:
    return choose("attack", attack, searches()) if isinstance(attack, str) else _OWN


class Plan(NamedTuple):
    """A stage with nothing left unset.

    Attributes:
        own: From a threat model to the user's attack or search. None for a named attack.
        follows: Whether the attack keeps to whichever threat model it is given.
        stream: Tells its random draws from those of other stages.
        shrinks: Whenever the attack fools the model, it goes on at a smaller radius.
    """

    name: str
    kind: AttackKind
    own: Callable[[ThreatModel], Attack] | None
    follows: bool
    loss: str | Loss
    steps: int
    restarts: int
    targets: int
    eot: int
    large_radii: bool
    stream: str
    shrinks: bool = False

    @property
    def loss_function(self) -> Loss:
        return LOSSES[self.loss] if isinstance(self.loss, str) else self.loss

    @property
    def minimal(self) -> bool:
        """Whether it seeks the nearest point that fools, at any radius, and so runs to its end."""
        return self.shrinks or self.kind.search is NEAREST.search

    @property
    def packaged(self) -> bool:
        """Whether the user built it with a function of this package, such as `attacks.pgd`."""
        return self.stream.rpartition("/")[0] == _PACKAGED

    @property
    def softens(self) -> bool:
        return self.kind.search in (NEAREST.search, ATTACKS["anneal"].search)

    @property
    def budget(self) -> str:
        counts = (self.restarts, "restarts"), (self.eot, "EOT passes")
        loss = self.loss if isinstance(self.loss, str) else "its own"
        unit = "query" if self.kind.family == "random" else "step"
        parts = [
            self.steps and f"{self.steps} {plural(self.steps, unit)}",
            self.kind.detail or None,
            self.targets and counted(self.targets, "target"),
            *(f"{count} {what}" for count, what in counts if count > 1),
            self.large_radii and "large-radius schedule",
            (self.own or self.loss != self.kind.loss) and f"{loss} loss",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    @property
    def passes(self) -> int:
        """Roughly the forward and backward passes that one robust example costs."""
        each = {"random": 1, "boundary": 3}.get(self.kind.family, 2)
        return each * self.steps * self.restarts * max(self.targets, 1) * self.eot

    def attack(self, threat: ThreatModel, like: Tensor, classes: int, restart: bool) -> Attack:
        """The user's function, or else a search that keeps its best point."""
        if self.own is not None:
            attack = self.own(threat)
        else:
            assert self.kind.search is not None
            budget = Budget(like, self.steps, classes, self.targets > 0, restart, self.large_radii)
            attack = self.kind.search(threat, budget)
        if not isinstance(attack, Search):
            return attack
        return shrinking(completed(attack)) if self.shrinks else completed(attack)


def plan_of(stage: Stage, threat: ThreatModel) -> Plan:
    """Build a stage's attack, and fill in its defaults."""
    if isinstance(stage.attack, str) and is_factory(stage.attack):
        build = partial(call_factory, stage.attack)
        stage = replace(stage, attack=None, name=stage.name or stage.attack, build=build)
    given, stage = stage, _built(stage, threat)
    attack: Any = stage.attack
    kind, own, follows = _kind(attack), None, True
    if kind is not _OWN:
        name = stream = attack.lower()
    else:
        name = getattr(attack, "__name__", type(attack).__name__)
        # Stored evaluations keyed the draws of every attack of this package by one name.
        stream = _PACKAGED if isinstance(attack, Built) else name
        follows = given.build is not None or rebuilt(attack, threat, threat) is not None

        def own(other: ThreatModel) -> Any:
            if other is threat or not follows:
                return attack
            return _built(given, other).attack if given.build else rebuilt(attack, threat, other)

    if stage.large_radii and not threat.sparse:
        raise InputError(f"large_radii is a schedule for l1, but the norm is {threat.norm}.")
    searched = isinstance(attack, Search)
    loss = stage.loss or (attack.loss if searched else None) or kind.loss
    return Plan(
        name=stage.name or name,
        kind=kind,
        own=own,
        follows=follows,
        loss=loss.lower() if isinstance(loss, str) else loss,
        steps=len(attack.iterations) if searched else stage.steps or kind.steps,
        restarts=stage.restarts or kind.restarts,
        targets=kind.targets if stage.targets is None else stage.targets,
        eot=stage.eot,
        large_radii=stage.large_radii,
        stream=stream,
    )


def _built(stage: Stage, threat: ThreatModel) -> Stage:
    """The stage with its attack in place of `build`. Its settings win over a built stage's."""
    if stage.build is None:
        return stage
    made = stage.build(threat)
    if not (isinstance(made, Stage) or callable(made)):
        raise InputError(
            f"{stage.name or 'build'} must return an attack, a Search or a Stage, but returned "
            f"{type(made).__name__}."
        )
    inner, unset = made if isinstance(made, Stage) else Stage(made), vars(Stage(build=stage.build))
    settings = {name: value for name, value in vars(stage).items() if value != unset[name]}
    return _built(replace(inner, **{k: v for k, v in settings.items() if k != "build"}), threat)
