"""The attacks of a suite at one radius, and what they have broken so far."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..attacks import ThreatModel
from ._engine import Engine, Find, Sweep
from ._result import Progress, StageResult
from ._suites import Plan

INHERITED = "smaller radii"


class Campaign:
    """Runs stages in turn, each on the examples that still stand.

    Args:
        earlier: The campaign at the next smaller radius, whose finds hold here too.
        individual: Run each stage on all the correct examples.
    """

    def __init__(
        self,
        engine: Engine,
        threat: ThreatModel,
        earlier: "Campaign | None",
        individual: bool,
        progress: Callable[[Progress], None],
    ) -> None:
        self.engine, self.threat, self.individual, self.progress = (
            engine,
            threat,
            individual,
            progress,
        )
        self.correct = engine.ranked[:, 0] == engine.examples.y
        self.finds: dict[int, Find] = {} if earlier is None else dict(earlier.finds)
        self.broken_by = torch.full((engine.examples.n,), -1)
        self.broken_by[list(self.finds)] = 0
        self.stages: list[StageResult] = []
        self.warnings: list[str] = []
        if earlier is not None:
            budget = f"found up to {earlier.threat.eps:.6g}"
            self.stages.append(StageResult(INHERITED, budget, len(self.survivors()), 0.0, 0, 0))

    def survivors(self) -> Tensor:
        return (self.correct & (self.broken_by < 0)).nonzero().flatten()

    def attack(self, plan: Plan, examples: Tensor | None = None, *, measure: bool = False) -> Sweep:
        """Every run of a plan on some examples, by default the survivors."""
        if examples is None:
            examples = self.correct.nonzero().flatten() if self.individual else self.survivors()
        runs = torch.arange(max(plan.targets, 1) * plan.restarts)
        lanes = examples.repeat(len(runs)), runs.repeat_interleave(len(examples))
        return self.run(plan, *lanes, measure=measure)

    def run(
        self, plan: Plan, example: Tensor, run: Tensor, *, measure: bool = False, budget: str = ""
    ) -> Sweep:
        """Some runs of a plan, in this order, as one stage."""
        if self.threat.eps == 0:
            example, run = example[:0], run[:0]
        name = f"{self.threat.eps!r}/{len(self.stages)}/{plan.name}"
        margin = torch.full((len(example),), torch.nan) if measure else None
        sweep = Sweep(name, plan, self.threat, example, run, margin)
        standing = int(self.correct.sum()) if self.individual else len(self.survivors())

        def report(done: float) -> None:
            left = standing - len(sweep.finds)
            self.progress(
                Progress(float(self.threat.eps), plan.name, done, left, len(self.correct))
            )

        self.engine.finish(sweep, report)
        new = {i: find for i, find in sweep.finds.items() if i not in self.finds}
        self.finds.update(new)
        self.broken_by[list(new)] = len(self.stages)
        seconds, forward, backward, refused = sweep.tally.tolist()
        left = standing - len(sweep.finds)
        self.stages.append(
            StageResult(
                plan.name, budget or plan.budget, left, seconds, int(forward), int(backward)
            )
        )
        if refused:
            self.warnings.append(
                f"{plan.name} returned {int(refused)} images outside the ball or outside [0, 1]. "
                "They were not counted."
            )
        return sweep
