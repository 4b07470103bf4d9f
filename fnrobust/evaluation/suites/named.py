"""The suites that have names, and reading a user's choice of suites and attacks."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ...attacks import ATTACKS
from ...attacks.table import attack_title
from ...errors import InputError, unknown
from ...plugins import is_factory
from ...searches import Attack
from ...threats import ThreatModel
from ...words import in_words
from ..search.plans import Plan, plan_of
from ..search.stages import Stage
from . import minimum
from .fast import run_fast
from .strong import run_strong
from .suite import Choice, Suite, SuiteKind, qualified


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
        "Annealing, APGD, FAB and Square, each for as long as it breaks images",
        _strong,
        run=run_strong,
        share=0.3,
        budgeted=True,
    ),
    "plus": SuiteKind("AutoAttack (plus)", "AutoAttack with more restarts", _plus, published=True),
    "rand": SuiteKind("AutoAttack (rand)", "For randomised models", _rand, published=True),
}
"""The suites by name."""


def _greedy_suite(title: str, *, restarts: int = 1, queries: int = 0) -> SuiteKind:
    stages = [
        Stage("greedy", loss="ce", targets=0, restarts=restarts),
        Stage("greedy", restarts=restarts),
    ]
    if queries:
        stages.append(Stage("square", steps=queries))
    return SuiteKind(title, "", lambda threat: stages)


PIXEL_QUERIES = 1000
"""Of the short random search under a threat model that chooses positions."""

_RESTARTED = _greedy_suite("Restarted greedy attack and random search", restarts=5, queries=10000)
_FOR_POSITIONS = {
    **SUITES,
    "short": _greedy_suite("Greedy attack"),
    "fast": _greedy_suite("Greedy attack and a short random search", queries=PIXEL_QUERIES),
    "standard": _greedy_suite("Greedy attack and random search", queries=5000),
    "plus": _RESTARTED,
    "strong": _RESTARTED,
}
"""The suites under a threat model that chooses positions, for which AutoAttack has no version."""

_CUSTOM = SuiteKind("", "", lambda threat: [])
_MINIMUM = SuiteKind(
    "Minimum radius", "", lambda threat: [], run=minimum.run_minimum, budgeted=True
)


def check_suite(suite: Choice, threat: ThreatModel) -> None:
    """Refuse a suite that names no attack, or that cannot run under a threat model.

    `evaluate` does the same. This needs no model or images, so it can come before reading them.
    """
    check_abilities(suite_of(suite, threat), threat, torch.zeros(1, 3, 8, 8))


def check_abilities(suite: Suite, threat: ThreatModel, like: Tensor) -> None:
    """Build each named attack for images like these, which refuses one that cannot run."""
    for plan in suite.plans:
        if plan.own is None:
            plan._replace(steps=1).attack(threat, like, boundaries=2, restart=False)


def suite_of(choice: Choice, threat: ThreatModel) -> Suite:
    """The plans of a suite, given by name or as a list of suites and attacks."""
    if isinstance(choice, Suite):
        return choice
    suites = _FOR_POSITIONS if threat.chooses_positions else SUITES
    entries = _entries(choice)
    names = [_suite_name(entry, in_list=not isinstance(choice, str)) for entry in entries]
    uses: Counter[str] = Counter()

    def planned(stage: Stage) -> Plan:
        """Its plan, with random draws unlike those of an earlier use of the same attack."""
        plan = plan_of(stage, threat)
        number = uses[plan.stream]
        uses[plan.stream] += 1
        return plan._replace(stream=f"{plan.stream}/{number}")

    parts = []
    for entry, name in zip(entries, names, strict=True):
        if name is None:
            parts.append((_CUSTOM, [planned(_stage_of(entry))]))
        else:
            parts.append((suites[name], [planned(stage) for stage in suites[name].stages(threat)]))
    if len(names) > 1 or names[0] is None:
        titles = [kind.title or attack_title(plans[0].name) for kind, plans in parts]
        return Suite("custom", in_words(titles), autoattack=False, parts=parts, warnings=[])
    kind = suites[names[0]]
    return Suite(names[0], kind.title, autoattack=kind.published, parts=parts, warnings=[])


def _entries(choice: Choice) -> Sequence[str | Stage | Attack]:
    entries: Sequence[str | Stage | Attack]
    if isinstance(choice, str):
        entries = [entry for entry in choice.split(",") if entry.strip()]
    elif isinstance(choice, Stage) or callable(choice):
        entries = [choice]
    else:
        entries = choice
    if not isinstance(entries, Sequence) or not entries:
        raise InputError("The suite must be a name, or a list of at least one attack.")
    return entries


def _suite_name(entry: str | Stage | Attack, *, in_list: bool) -> str | None:
    """The suite that an entry names. In a list, a name that an attack has too is the attack's."""
    if not isinstance(entry, str):
        return None
    word = entry.strip().lower()
    if word not in SUITES or (in_list and word in ATTACKS):
        return None
    return word


def _stage_of(entry: str | Stage | Attack) -> Stage:
    if isinstance(entry, Stage):
        return entry
    if not isinstance(entry, str):
        return Stage(entry)
    name = entry.strip()
    if name.lower() not in ATTACKS and not is_factory(entry):
        raise unknown("suite or attack", name, {*SUITES, *ATTACKS})
    return Stage(name)


def with_minimum(suite: Suite) -> Suite:
    """The suite, after a search for minimum radii."""
    parts = [(_MINIMUM, [minimum.PLAN]), *suite.parts]
    if suite.plans:
        return qualified(suite._replace(parts=parts), "after a search for minimum radii")
    return suite._replace(name="minimum", title=_MINIMUM.title, parts=parts)
