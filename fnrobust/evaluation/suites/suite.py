"""What a suite is: stages, and a function that runs them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...report.caveats import Caveat
from ...searches import Attack
from ...threats import ThreatModel
from ..search.plans import Plan
from ..search.stages import Stage
from .cascade import Cascade

Choice = str | Stage | Attack | Sequence[str | Stage | Attack]
"""A suite as a user gives it: a name, a stage, an attack, or a list of those."""


def run_in_turn(cascade: Cascade, plans: list[Plan]) -> None:
    """Run each plan in full, on the examples that still stand."""
    for plan in plans:
        cascade.attack(plan)


class SuiteKind(NamedTuple):
    """A row of `SUITES`.

    Attributes:
        title: What a report calls its figure.
        summary: What it runs, for the help.
        stages: Its stages under a threat model.
        published: Whether it is a published version of AutoAttack.
        run: Runs the stages' plans. It may choose each stage from the results of those before.
        share: Roughly how much of its plans' budget it spends.
        budgeted: Whether the evaluation's budget scales it.
    """

    title: str
    summary: str
    stages: Callable[[ThreatModel], list[Stage]]
    published: bool = False
    run: Callable[[Cascade, list[Plan]], None] = run_in_turn
    share: float = 1.0
    budgeted: bool = False


class Suite(NamedTuple):
    """What was asked for, as plans. Each part is a named suite or a single attack.

    Attributes:
        autoattack: Whether it runs as a version of AutoAttack was published.
        followed_up: Whether attacks are added where it leaves too many examples standing.
        queried: Whether each pass is a query, of which as few as possible are to be sent.
    """

    name: str
    title: str
    autoattack: bool
    parts: list[tuple[SuiteKind, list[Plan]]]
    warnings: list[Caveat]
    followed_up: bool = True
    queried: bool = False

    @property
    def plans(self) -> list[Plan]:
        return [plan for _, plans in self.parts for plan in plans]

    @property
    def budgeted(self) -> bool:
        """Whether a budget scales any of its parts."""
        return any(kind.budgeted for kind, _ in self.parts)

    @property
    def adaptive(self) -> list[int]:
        """The places of the parts that decide as they go what to attack."""
        return [i for i, (kind, _) in enumerate(self.parts) if kind.run is not run_in_turn]

    @property
    def expected_passes(self) -> float:
        """Roughly the passes that one robust example costs, at a budget of 1."""
        return sum(kind.share * plan.passes for kind, plans in self.parts for plan in plans)


def qualified(suite: Suite, how: str) -> Suite:
    """A suite that is not run as it was published, and so is not to be called AutoAttack."""
    title = f"{suite.name.capitalize()} suite" if suite.autoattack else suite.title
    return suite._replace(title=f"{title}, {how}", autoattack=False)
