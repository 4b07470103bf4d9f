"""Which attacks to run, and on what budget."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from torch import Tensor

from .._errors import InputError, check_range, choose
from ..attacks import ATTACKS, LOSSES, Attack, ThreatModel
from ..attacks._search import Budget, Search

SUITES = ("clean", "pgd", "fast", "short", "standard", "plus", "rand")


class _Defaults(NamedTuple):
    loss: str
    steps: int
    restarts: int
    targets: int


_ATTACKS = {
    "pgd": _Defaults("ce", 50, 1, 0),
    "apgd-ce": _Defaults("ce", 100, 5, 0),
    "apgd-dlr": _Defaults("dlr", 100, 5, 0),
    "apgd-t": _Defaults("dlr", 100, 1, 9),
    "fab": _Defaults("margin", 100, 5, 0),
    "fab-t": _Defaults("margin", 100, 1, 9),
    "square": _Defaults("margin", 5000, 1, 0),
}
_OWN = _Defaults("ce", 0, 1, 0)


@dataclass(frozen=True)
class Stage:
    """One attack of a custom suite. What is left unset is as in AutoAttack's custom version.

    Attributes:
        attack: "pgd", "apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t", "square", or your own
            `attack(score, x, key)`, which gets one key for each example.
        steps: Iterations, or Square's queries.
        restarts: Runs from different random starts, for each target.
        targets: How many of the likeliest wrong classes to aim at in turn; 0 for none.
        loss: "ce", "dlr" or "margin". It is the `score` that your own attack gets.
        eot: Passes to average over, for a randomised model.
        large_radii: For APGD under L1, run at three and two times the radius first.
    """

    attack: str | Attack
    _: KW_ONLY
    steps: int | None = None
    restarts: int | None = None
    targets: int | None = None
    loss: str | None = None
    eot: int = 1
    large_radii: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.attack, str):
            choose("attack", self.attack, _ATTACKS)
        elif not callable(self.attack):
            raise InputError(f"An attack must be a name or a function, but is {self.attack!r}.")
        elif self.steps is not None or self.eot != 1:
            raise InputError("steps and eot cannot act on an attack of your own. Set them in it.")
        for name, least in (("steps", 1), ("restarts", 1), ("targets", 0), ("eot", 1)):
            check_range(name, getattr(self, name), at_least=least)
        if self.loss is not None:
            choose("loss", self.loss, LOSSES)
        name = self.attack.lower() if isinstance(self.attack, str) else ""
        if name.startswith("fab") and (self.loss or "margin").lower() != "margin":
            raise InputError(f"FAB works on the margin, and cannot use the loss {self.loss!r}.")
        if self.large_radii and not name.startswith("apgd"):
            raise InputError("large_radii is a schedule of APGD, and acts on no other attack.")


class Plan(NamedTuple):
    """A stage with nothing left unset. `stream` tells its random draws from other stages'."""

    name: str
    own: Attack | None
    loss: str
    steps: int
    restarts: int
    targets: int
    eot: int
    large_radii: bool
    stream: str

    @property
    def budget(self) -> str:
        counts = (self.restarts, "restarts"), (self.eot, "EOT passes")
        parts = [
            self.steps and f"{self.steps} {'queries' if self.name == 'square' else 'steps'}",
            self.name == "pgd" and not self.own and "step ε/4",
            self.targets and f"{self.targets} target{'s' * (self.targets > 1)}",
            *(f"{count} {what}" for count, what in counts if count > 1),
            self.large_radii and "large-radius schedule",
            (self.own or self.loss != _ATTACKS[self.name].loss) and f"{self.loss} loss",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    @property
    def passes(self) -> int:
        """Roughly the forward and backward passes that one robust example costs."""
        each = {"square": 1, "fab": 3, "fab-t": 3}.get(self.name, 2)
        return each * self.steps * self.restarts * max(self.targets, 1) * self.eot

    def search(self, threat: ThreatModel, like: Tensor, restarted: bool) -> Search:
        budget = Budget(like, self.steps, 1, True, restarted, self.large_radii)
        return ATTACKS[self.name].search(threat, budget)


class Suite(NamedTuple):
    """A suite fitted to a model. The plans of `fast` are those that it falls back on."""

    name: str
    title: str
    autoattack: bool
    plans: list[Plan]
    warnings: list[str]


def stages_of(suite: str | Sequence[str | Stage | Attack], norm: str) -> tuple[str, list[Stage]]:
    """The name and stages of a suite, given by name or as a list."""
    if not isinstance(suite, str):
        if not isinstance(suite, Sequence) or not suite:
            raise InputError("The suite must be a name, or a list of at least one attack.")
        stages = [each if isinstance(each, Stage) else Stage(each) for each in suite]
        if norm != "l1" and any(stage.large_radii for stage in stages):
            raise InputError(f"large_radii is a schedule for l1, but the norm is {norm}.")
        return "custom", stages
    apgd_ce, apgd_t = Stage("apgd-ce", restarts=1), Stage("apgd-t")
    if norm == "l1":
        apgd_ce = Stage("apgd-ce", large_radii=True)
        apgd_t = Stage("apgd-t", targets=5, large_radii=True)
    standard = [apgd_ce, apgd_t, Stage("fab-t"), Stage("square")]
    table = {
        "clean": [],
        "pgd": [Stage("pgd")],
        "fast": standard,
        "short": standard[:2],
        "standard": standard,
        "plus": [Stage(a) for a in ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t")],
        "rand": [Stage(a, restarts=1, eot=20) for a in ("apgd-ce", "apgd-dlr")],
    }
    return suite.lower(), choose("suite", suite, table)


def plan_of(stage: Stage, classes: int) -> Plan:
    """Fill in a stage's defaults, within what a model with this many classes allows."""
    if isinstance(stage.attack, str):
        name, own = stage.attack.lower(), None
    else:
        name, own = getattr(stage.attack, "__name__", type(stage.attack).__name__), stage.attack
    defaults = _OWN if own else _ATTACKS[name]
    targets = min(defaults.targets if stage.targets is None else stage.targets, classes - 1)
    loss = (stage.loss or defaults.loss).lower()
    if loss == "dlr" and classes < (4 if targets else 3):
        loss = "margin"
    steps, restarts = stage.steps or defaults.steps, stage.restarts or defaults.restarts
    return Plan(name, own, loss, steps, restarts, targets, stage.eot, stage.large_radii, name)


def fit(name: str, stages: list[Stage], norm: str, classes: int) -> Suite:
    """Fit a suite to the number of classes, and say what that changed."""
    plans: list[Plan] = []
    warnings, changed = [], False
    for stage in stages:
        plan, wanted = plan_of(stage, classes), plan_of(stage, 2**31)
        if plan.loss != wanted.loss:
            changed = True
            warnings.append(
                f"With {classes} classes the DLR loss is undefined, so {plan.name} used the "
                "margin. The result is non-standard."
            )
        if plan.targets < wanted.targets:
            warnings.append(
                f"With {classes} classes, {plan.name} could aim at only {plan.targets} of its "
                f"{wanted.targets} targets."
            )
        earlier = sum(other.name == plan.name for other in plans)
        plans.append(plan._replace(stream=f"{plan.name}/{earlier}"))
    if name == "plus" and norm == "l1":
        warnings.append(
            "The plus suite is meant for linf and l2. It lacks the large-radius schedule, so "
            "under l1 it can be weaker than standard."
        )
    published = name in ("standard", "plus", "rand")
    title = {
        "clean": "No attack",
        "pgd": "PGD-50",
        "fast": "Fast suite",
        "short": "APGD-CE and APGD-T",
        "custom": "Custom suite",
    }.get(name, f"{name.capitalize()} suite" if changed else f"AutoAttack ({name})")
    return Suite(
        name, title + ", non-standard" * changed, published and not changed, plans, warnings
    )
