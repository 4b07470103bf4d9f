"""The suites: which attacks to run, and in what order."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...attacks import Attack, ThreatModel
from ...attacks.pixels import Pixels
from ...errors import InputError, unknown
from ...plugins import is_factory
from ..search.stages import Plan, Stage, plan_of, searches
from . import minimum
from .cascade import Cascade
from .fast import run_fast
from .strong import run_strong

Choice = str | Stage | Attack | Sequence[str | Stage | Attack]


def _in_turn(cascade: Cascade, plans: list[Plan]) -> None:
    for plan in plans:
        cascade.attack(plan)


class SuiteKind(NamedTuple):
    """A row of `SUITES`.

    Attributes:
        title: What a report calls its figure.
        summary: What it runs, for the help.
        stages: Its stages under a threat model.
        published: Whether it is a published version of AutoAttack.
        run: Runs the stages' plans, by default each in turn on the examples that still stand.
        share: Roughly how much of its plans' budget it spends.
    """

    title: str
    summary: str
    stages: Callable[[ThreatModel], list[Stage]]
    published: bool = False
    run: Callable[[Cascade, list[Plan]], None] = _in_turn
    share: float = 1.0


def _apgd_pair(threat: ThreatModel) -> list[Stage]:
    if threat.sparse:
        return [Stage("apgd-ce", large_radii=True), Stage("apgd-t", targets=5, large_radii=True)]
    return [Stage("apgd-ce", restarts=1), Stage("apgd-t")]


def _standard(threat: ThreatModel) -> list[Stage]:
    return [*_apgd_pair(threat), Stage("fab-t"), Stage("square")]


def _strong(threat: ThreatModel) -> list[Stage]:
    large = threat.sparse
    return [
        Stage("apgd-ce", restarts=1, large_radii=large),
        Stage("apgd-t", loss="margin", large_radii=large),
        Stage("anneal"),
        Stage("square"),
    ]


def _plus(threat: ThreatModel) -> list[Stage]:
    return [Stage(name) for name in ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t")]


def _rand(threat: ThreatModel) -> list[Stage]:
    return [Stage(name, restarts=1, eot=20) for name in ("apgd-ce", "apgd-dlr")]


SUITES = {
    "clean": SuiteKind("No attack", "No attack", lambda threat: []),
    "pgd": SuiteKind("PGD-50", "50 steps of PGD", lambda threat: [Stage("pgd")]),
    "fast": SuiteKind(
        "Fast suite",
        "The attacks of standard, on the examples that may still fall",
        _standard,
        run=run_fast,
        share=0.1,
    ),
    "short": SuiteKind("APGD-CE and APGD-T", "The first two attacks of standard", _apgd_pair),
    "standard": SuiteKind("AutoAttack (standard)", "AutoAttack", _standard, published=True),
    "strong": SuiteKind(
        "Strong suite",
        "Annealed searches, spent where a verdict can still change",
        _strong,
        run=run_strong,
        share=0.15,
    ),
    "plus": SuiteKind("AutoAttack (plus)", "AutoAttack with more restarts", _plus, published=True),
    "rand": SuiteKind("AutoAttack (rand)", "For randomised models", _rand, published=True),
}
"""The suites by name."""


def _on_pixels(title: str, restarts: int, queries: int) -> SuiteKind:
    stages = [Stage("greedy", loss="ce", targets=0, restarts=restarts)]
    stages.append(Stage("greedy", restarts=restarts))
    stages += [Stage("square", steps=queries)] if queries else []
    return SuiteKind(title, "", lambda threat: stages)


PIXEL_QUERIES = 1000
"""Of the short random search under L0 and patches."""

_ON_PIXELS = {
    "short": _on_pixels("Greedy attack", 1, 0),
    "fast": _on_pixels("Greedy attack and a short random search", 1, PIXEL_QUERIES),
    "standard": _on_pixels("Greedy attack and random search", 1, 5000),
    **dict.fromkeys(
        ("plus", "strong"), _on_pixels("Restarted greedy attack and random search", 5, 10000)
    ),
}
"""What these suites are under L0 and patches, for which AutoAttack has no version."""


def _suites_under(threat: ThreatModel) -> dict[str, SuiteKind]:
    return {**SUITES, **_ON_PIXELS} if isinstance(threat, Pixels) else SUITES


_CUSTOM = SuiteKind("Custom suite", "", lambda threat: [])
_MINIMUM = SuiteKind("Minimum radius", "", lambda threat: [], run=minimum.run_minimum)


class Suite(NamedTuple):
    """What was asked for, as plans. Each part is a named suite or a single attack."""

    name: str
    title: str
    autoattack: bool
    parts: list[tuple[SuiteKind, list[Plan]]]
    warnings: list[str]

    @property
    def plans(self) -> list[Plan]:
        return [plan for _, plans in self.parts for plan in plans]

    @property
    def budgeted(self) -> bool:
        """Whether a budget scales any of its parts."""
        return any(kind.run in (run_strong, minimum.run_minimum) for kind, _ in self.parts)

    @property
    def adaptive(self) -> list[int]:
        """The places of the parts that decide as they go what to attack."""
        return [i for i, (kind, _) in enumerate(self.parts) if kind.run is not _in_turn]


def check_suite(suite: Choice, threat: ThreatModel) -> None:
    """Refuse a suite that names no attack, or that cannot run under a threat model.

    `evaluate` does the same. This needs no model or images, so it can come before reading them.
    """
    check_abilities(suite_of(suite, threat), threat, torch.zeros(1, 3, 8, 8))


def check_abilities(suite: Suite, threat: ThreatModel, like: Tensor) -> None:
    for plan in suite.plans:
        if plan.own is None:
            plan._replace(steps=1).attack(threat, like, 2, False)


def suite_of(choice: Choice, threat: ThreatModel) -> Suite:
    """The plans of a suite, given by name or as a list of suites and attacks."""
    if isinstance(choice, Suite):
        return choice
    name, parts = _parts(choice, threat)
    seen: Counter[str] = Counter()

    def planned(stage: Stage) -> Plan:
        plan = plan_of(stage, threat)
        seen[plan.stream] += 1
        return plan._replace(stream=f"{plan.stream}/{seen[plan.stream] - 1}")

    whole = _suites_under(threat).get(name, _CUSTOM)
    plans = [(kind, [planned(stage) for stage in stages]) for kind, stages in parts]
    return Suite(name, whole.title, whole.published, plans, [])


def _parts(choice: Choice, threat: ThreatModel) -> tuple[str, list[tuple[SuiteKind, list[Stage]]]]:
    entries: Sequence[str | Stage | Attack]
    if isinstance(choice, str):
        entries = [entry for entry in choice.split(",") if entry.strip()]
    elif isinstance(choice, Stage) or callable(choice):
        entries = [choice]
    else:
        entries = choice
    if not isinstance(entries, Sequence) or not entries:
        raise InputError("The suite must be a name, or a list of at least one attack.")
    parts, name = [], "custom"
    for entry in entries:
        word = entry.strip().lower() if isinstance(entry, str) else ""
        # In a list, a name that both an attack and a suite have is the attack's.
        if word in SUITES and (isinstance(choice, str) or word not in searches()):
            kind = _suites_under(threat)[word]
            parts.append((kind, kind.stages(threat)))
            name = word
        elif isinstance(entry, str):
            if not (word in searches() or is_factory(entry)):
                raise unknown("suite or attack", entry.strip(), {*SUITES, *searches()})
            parts.append((_CUSTOM, [Stage(entry.strip())]))
        else:
            parts.append((_CUSTOM, [entry if isinstance(entry, Stage) else Stage(entry)]))
    return name if len(parts) == 1 else "custom", parts


def with_minimum(suite: Suite) -> Suite:
    """The suite, after a search for minimum radii."""
    parts = [(_MINIMUM, [minimum.PLAN]), *suite.parts]
    if suite.plans:
        return qualified(suite._replace(parts=parts), "after a search for minimum radii")
    return suite._replace(name="minimum", title=_MINIMUM.title, parts=parts)


def fit(suite: Suite, classes: int) -> Suite:
    """Fit a suite to the number of classes, and say what that changed."""
    warnings = []

    def fitted(plan: Plan) -> Plan:
        targets, loss = min(plan.targets, classes - 1), plan.loss
        if loss == "dlr" and classes < (4 if targets else 3):
            loss = "margin"
            warnings.append(
                f"With {classes} classes the DLR loss is undefined, so {plan.name} used the "
                "margin. The result is non-standard."
            )
        return plan._replace(targets=targets, loss=loss)

    parts = [(kind, [fitted(plan) for plan in plans]) for kind, plans in suite.parts]
    suite = suite._replace(parts=parts, warnings=[*warnings, *suite.warnings])
    return qualified(suite, "non-standard") if warnings else suite


def qualified(suite: Suite, how: str) -> Suite:
    """A suite that is not run as it was published, and so is not to be called AutoAttack."""
    title = f"{suite.name.capitalize()} suite" if suite.autoattack else suite.title
    return suite._replace(title=f"{title}, {how}", autoattack=False)
