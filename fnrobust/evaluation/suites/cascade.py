"""The stages of a suite at one radius, and what they have broken so far.

A suite is a plain function of a cascade. It runs a stage with `attack`, `run` or `measure`, looks
at the `survivors` and at the margins that came back, and chooses its next stage. It stores nothing
to resume: the journal gives back each finished stage, so the suite makes the same choices again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ...report.caveats import Caveat
from ...threats import ThreatModel
from ..inputs.examples import digest
from ..inputs.threats import for_first, largest_radius, on_device
from ..result import Progress, StageResult
from ..search.context import Context
from ..search.finds import Find, Finds
from ..search.gradients import Gradients, survey
from ..search.identity import attack_digest
from ..search.plans import Plan, plan_of
from ..search.scheduler import finish
from ..search.stages import Stage
from ..search.work import Tally, Work
from . import checks

INHERITED = "smaller radii"
"""The name of the stage that stands for what was found at smaller radii."""


def all_runs(plan: Plan, examples: Tensor) -> tuple[Tensor, Tensor]:
    """The example and attempt of every run of a plan, with all the first attempts first."""
    attempts = torch.arange(plan.attempts)
    return examples.repeat(len(attempts)), attempts.repeat_interleave(len(examples))


class Cascade:
    """Runs stages in turn, each on the examples that still stand.

    Args:
        earlier: The cascade at the next smaller radius, whose finds hold here too.
        individual: Run each stage on all the correct examples.

    Attributes:
        correct: Whether each example is unbroken before any attack.
        finds: What broke each example within this radius.
        nearest: The smallest find of each example at any radius, shared by a curve's cascades.
        broken_by: The place in `stages` of the stage that broke each example, or −1.
        families: That of each stage's attack, if it is to be compared with the others.
        dependencies: A digest of what the suite's description leaves open so far, such as the
            user's own attacks and losses. It is part of the name under which a stage is recorded,
            so a change in one repeats its stage and all after it.
    """

    def __init__(
        self,
        context: Context,
        threat: ThreatModel,
        earlier: Cascade | None,
        individual: bool,
        progress: Callable[[Progress], None],
    ) -> None:
        self.context = context
        self.threat = threat
        self.radius = largest_radius(threat)
        self.individual = individual
        self.progress = progress
        self.correct = context.clean.unbroken
        self.finds: dict[int, Find] = {}
        self.nearest: dict[int, Find] = {}
        self.broken_by = torch.full((context.examples.n,), -1)
        self.stages: list[StageResult] = []
        self.families: list[str] = []
        self.warnings: list[Caveat] = []
        self.dependencies = _adaptations(context)
        if earlier is not None:
            self._inherit(earlier)

    def _inherit(self, earlier: Cascade) -> None:
        self.nearest = earlier.nearest
        self.dependencies = earlier.dependencies
        self.finds = self._within_radius(earlier.nearest) | earlier.finds
        self.broken_by[list(self.finds)] = 0
        budget = f"found up to {earlier.radius:.6g}"
        standing = self._count_correct(self.survivors().tolist())
        self.stages.append(StageResult(INHERITED, budget, standing, 0.0, 0, 0))
        self.families.append("")

    def correct_examples(self) -> Tensor:
        return self.correct.nonzero().flatten()

    def survivors(self) -> Tensor:
        """The correct examples that no stage has broken."""
        return (self.correct & (self.broken_by < 0)).nonzero().flatten()

    def stands(self, examples: Tensor) -> Tensor:
        """Whether each of these examples is a survivor."""
        return torch.isin(examples, self.survivors())

    def gradients(self, examples: Tensor, threat: ThreatModel | None = None) -> Gradients:
        """What is wrong with the gradients of these examples, by default at this radius."""
        context = self.context
        threat = threat or self.threat
        return survey(
            context.exact, context.examples, examples, threat, context.batching, context.goal
        )

    def plan(self, stage: Stage) -> Plan:
        """The plan of a stage that a suite adds on the way, fitted to the goal and the model."""
        context = self.context
        plan = plan_of(stage, self.threat)
        return plan.fitted(context.goal, context.classes, context.clean.target_count)

    def depend_on(self, examples: Tensor) -> None:
        """Have the records of the stages from here on hold only for this choice of examples."""
        self.dependencies = digest(self.dependencies, [examples])

    def attack(self, plan: Plan) -> None:
        """Make every run of a plan, as one stage."""
        self.run(plan, *all_runs(plan, self._to_attack()), budget=plan.budget)

    def run(self, plan: Plan, example: Tensor, attempt: Tensor, *, budget: str) -> None:
        """Make some runs of a plan, in this order, as one stage. `budget` is for the report."""
        self._run_stage(self._work(plan, example, attempt, self.threat), budget)

    def measure(
        self,
        plan: Plan,
        example: Tensor,
        attempt: Tensor,
        *,
        budget: str,
        threat: ThreatModel | None = None,
    ) -> Tensor:
        """As `run`, and return the margin that each run reached, or NaN if its example fell.

        Args:
            threat: For a search for minimum radii, the radii from which it starts. Such a search
                returns the radius that each run found.
        """
        work = self._work(plan, example, attempt, threat or self.threat)
        work.measured = torch.full((len(work.example),), torch.nan)
        self._run_stage(work, budget)
        return work.measured

    def _to_attack(self) -> Tensor:
        return self.correct_examples() if self.individual else self.survivors()

    def _count_correct(self, examples: Iterable[int]) -> int:
        """A targeted goal also attacks images on which the model is wrong. Those are not robust."""
        return int(self.context.clean.correct[list(examples)].sum())

    def _within_radius(self, finds: dict[int, Find]) -> dict[int, Find]:
        return {i: find for i, find in finds.items() if find.norm <= self.radius}

    def _work(self, plan: Plan, example: Tensor, attempt: Tensor, threat: ThreatModel) -> Work:
        context, world = self.context, self.context.batching.world
        if self.radius == 0 and not plan.minimal:
            example, attempt = example[:0], attempt[:0]
        threat = on_device(threat, world.device)
        if plan.own or not isinstance(plan.loss, str):
            self._depend_on_code(plan, threat)
        name = f"{self.radius!r}/{len(self.stages)}/{plan.name}"
        return Work(
            context=context,
            name=f"{name}/{self.dependencies}" if self.dependencies else name,
            plan=plan,
            threat=threat,
            example=example,
            attempt=attempt,
            finds=Finds(context.store, context.keep if world.rank == 0 else 0),
            fallen=torch.zeros_like(self.correct),
        )

    def _depend_on_code(self, plan: Plan, threat: ThreatModel) -> None:
        """Have the records from here on hold only for this attack or loss of the user's."""
        context, examples, world = self.context, self.context.examples, self.context.batching.world
        with world.together():
            if context.journal.active:
                x = examples.images(torch.arange(min(examples.n, 2)), world.device)
                code = attack_digest(plan, for_first(threat, x, examples.shape), x, context.classes)
                self.dependencies = digest(self.dependencies + code, [])

    def _run_stage(self, work: Work, budget: str) -> None:
        plan, attacked = work.plan, self._to_attack().tolist()

        def report(done: float, fallen: int) -> None:
            if plan.minimal:
                fallen = len(self._newly_broken(work))
            self.progress(
                Progress(self.radius, plan.name, done, len(attacked) - fallen, len(self.correct))
            )

        finish(work, report)
        for example, find in work.finds.items():
            if example not in self.nearest or find.norm < self.nearest[example].norm:
                self.nearest[example] = find
        new = self._newly_broken(work)
        self.finds.update(new)
        self.broken_by[list(new)] = len(self.stages)
        # In individual mode, a stage also gets the credit for what others broke before it.
        fallen = new if plan.minimal else work.finds
        result = StageResult(
            name=plan.name,
            budget=budget,
            robust_correct=self._count_correct(attacked) - self._count_correct(fallen),
            seconds=float(work.tally[Tally.SECONDS]),
            forward_passes=int(work.tally[Tally.FORWARD]),
            backward_passes=int(work.tally[Tally.BACKWARD]),
        )
        self.stages.append(result)
        self.families.append("" if plan.minimal else plan.kind.family)
        self.warnings += _warnings_of(work)

    def _newly_broken(self, work: Work) -> dict[int, Find]:
        """A stage's finds, but for fallen examples and for minimum radii that lie past this one."""
        finds = self._within_radius(work.finds) if work.plan.minimal else work.finds
        return {i: find for i, find in finds.items() if i not in self.finds}


def _warnings_of(work: Work) -> list[Caveat]:
    plan, tally = work.plan, work.tally
    warnings = []
    if plan.own and tally[Tally.REFUSED]:
        warnings.append(checks.of_refusals(plan.name, int(tally[Tally.REFUSED])))
    did_nothing = not tally[Tally.MOVED] and not work.finds
    if plan.own and len(work.example) and did_nothing:
        warnings.append(checks.of_idleness(plan.name))
    if tally[Tally.NOT_FINITE]:
        warnings.append(checks.NOT_FINITE)
    return warnings


def _adaptations(context: Context) -> str:
    """How the searches were adapted to the model. What was recorded without that is done again."""
    adaptations = ["votes"] if context.verdicts.randomised else []
    if context.outputs.squashed_by is not None:
        adaptations.append(context.outputs.squashed_by)
    return ",".join(adaptations)
