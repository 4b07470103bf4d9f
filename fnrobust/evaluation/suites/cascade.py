"""The attacks of a suite at one radius, and what they have broken so far."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...attacks import ThreatModel
from ...attacks.call import NOT_FINITE
from ..inputs.examples import digest
from ..inputs.threats import for_examples, largest_radius, on_device
from ..result import Progress, StageResult
from ..search.gradients import Gradients, survey
from ..search.group import Tally, Work
from ..search.identity import attack_digest
from ..search.scheduler import Engine
from ..search.stages import Plan
from ..search.verdicts import Find, Finds
from . import checks

INHERITED = "smaller radii"


class Cascade:
    """Runs stages in turn, each on the examples that still stand.

    Args:
        earlier: The cascade at the next smaller radius, whose finds hold here too.
        individual: Run each stage on all the correct examples.

    Attributes:
        families: That of each stage's attack, if it is to be compared with the others.
        nearest: The smallest find of each example at any radius, shared by a curve's cascades.
        lineage: A digest of what the suite's description leaves open so far, such as the user's own
            attacks and losses. It is part of the name under which a stage is recorded, so a change
            in one repeats its stage and all after it.
    """

    def __init__(
        self,
        engine: Engine,
        threat: ThreatModel,
        earlier: "Cascade | None",
        individual: bool,
        progress: Callable[[Progress], None],
    ) -> None:
        self.engine, self.threat, self.radius = engine, threat, largest_radius(threat)
        self.individual, self.progress = individual, progress
        self.correct = engine.ranked[:, 0] == engine.examples.y
        self.nearest: dict[int, Find] = {} if earlier is None else earlier.nearest
        self.finds: dict[int, Find] = {} if earlier is None else dict(earlier.finds)
        self.finds = self._within(self.nearest) | self.finds
        self.lineage: str = _first_lineage(engine) if earlier is None else earlier.lineage
        self.broken_by = torch.full((engine.examples.n,), -1)
        self.broken_by[list(self.finds)] = 0
        self.stages: list[StageResult] = []
        self.families: list[str] = []
        self.warnings: list[str] = []
        if earlier is not None:
            budget = f"found up to {earlier.radius:.6g}"
            self.stages.append(StageResult(INHERITED, budget, len(self.survivors()), 0.0, 0, 0))
            self.families.append("")

    def survivors(self) -> Tensor:
        return (self.correct & (self.broken_by < 0)).nonzero().flatten()

    def gradients(self, examples: Tensor, threat: ThreatModel | None = None) -> Gradients:
        """What is wrong with the gradients of these examples, by default at this radius."""
        engine = self.engine
        threat = threat or self.threat
        return survey(engine.exact, engine.examples, examples, threat, engine.batching)

    def depend_on(self, examples: Tensor) -> None:
        """Have the records of the stages from here on hold only for this choice of examples."""
        self.lineage = digest(self.lineage, [examples])

    def _within(self, finds: dict[int, Find]) -> dict[int, Find]:
        return {i: find for i, find in finds.items() if find.norm <= self.radius}

    def attack(self, plan: Plan, *, measure: bool = False) -> Work:
        """Every run of a plan on the survivors."""
        examples = self.correct.nonzero().flatten() if self.individual else self.survivors()
        attempts = torch.arange(max(plan.targets, 1) * plan.restarts)
        runs = examples.repeat(len(attempts)), attempts.repeat_interleave(len(examples))
        return self.run(plan, *runs, measure=measure)

    def run(
        self,
        plan: Plan,
        example: Tensor,
        attempt: Tensor,
        *,
        measure: bool = False,
        budget: str = "",
        threat: ThreatModel | None = None,
    ) -> Work:
        """Some runs of a plan, in this order, as one stage.

        Args:
            measure: Record the margin that each run reaches.
            threat: For a search for minimum radii, the radii from which it starts.
        """
        engine, world = self.engine, self.engine.batching.world
        if self.radius == 0 and not plan.minimal:
            example, attempt = example[:0], attempt[:0]
        threat = on_device(threat or self.threat, world.device)
        work = Work(
            name=self._name(plan, threat),
            plan=plan,
            threat=threat,
            example=example,
            attempt=attempt,
            finds=Finds(engine.store, engine.keep if world.rank == 0 else 0),
            fallen=torch.zeros_like(self.correct),
            margin=torch.full((len(example),), torch.nan) if measure else None,
        )
        standing = int(self.correct.sum()) if self.individual else len(self.survivors())

        def report(done: float, fallen: int) -> None:
            if plan.minimal:  # Its finds may lie past the radius, or be of fallen examples.
                fallen = len(self._within(work.finds).keys() - self.finds.keys())
            now = Progress(self.radius, plan.name, done, standing - fallen, len(self.correct))
            self.progress(now)

        engine.finish(work, report)
        self.nearest |= {
            i: f
            for i, f in work.finds.items()
            if f.norm < self.nearest.get(i, f).norm or i not in self.nearest
        }
        fallen = self._within(work.finds) if plan.minimal else work.finds
        new = {i: find for i, find in fallen.items() if i not in self.finds}
        self.finds.update(new)
        self.broken_by[list(new)] = len(self.stages)
        tally = work.tally.tolist()
        costs = tally[Tally.SECONDS], int(tally[Tally.FORWARD]), int(tally[Tally.BACKWARD])
        left = standing - len(new if plan.minimal else work.finds)
        self.stages.append(StageResult(plan.name, budget or plan.budget, left, *costs))
        self.families.append("" if plan.shrinks else plan.kind.family)
        if tally[Tally.REFUSED] and plan.own:
            self.warnings.append(checks.of_refusals(plan.name, int(tally[Tally.REFUSED])))
        if plan.own and len(example) and not (tally[Tally.MOVED] or work.finds):
            self.warnings.append(checks.of_idleness(plan.name))
        if tally[Tally.NOT_FINITE]:
            self.warnings.append(NOT_FINITE)
        return work

    def _name(self, plan: Plan, threat: ThreatModel) -> str:
        engine, examples = self.engine, self.engine.examples
        if plan.own or not isinstance(plan.loss, str):
            with engine.batching.world.together():
                if engine.journal.active:
                    rows = torch.arange(min(examples.n, 2))
                    x = examples.images(rows, engine.batching.world.device)
                    threat = for_examples(threat, rows, examples.shape)
                    found = attack_digest(plan, threat, x, engine.classes)
                    self.lineage = digest(self.lineage + found, [])
        name = f"{self.radius!r}/{len(self.stages)}/{plan.name}"
        return f"{name}/{self.lineage}" if self.lineage else name


def _first_lineage(engine: Engine) -> str:
    """How the searches were adapted to the model. What was recorded without that is done again."""
    adaptations = ["votes"] if engine.judge.randomised else []
    if engine.outputs.squashed_by is not None:
        adaptations.append(engine.outputs.squashed_by)
    return ",".join(adaptations)
