"""The `strong` suite, which spends its passes where they can still change a verdict.

Short annealed searches show how much of each gap between two logits can be closed. Rounds of ever
longer searches then go to the targets whose remaining gap is smallest beside that. This trusts the
gradients, so Square probes the closest survivors, and if it does better it attacks them all.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...words import counted
from ..search.stages import Plan
from .cascade import Cascade


class _Round(NamedTuple):
    """Runs of one length, at a budget of 1.

    Attributes:
        share: The most runs, for each example that stands.
        hope: The largest gap that is worth a run, unless the round before closed a larger one.
        restarts: The most runs at one target.
    """

    steps: int
    share: float
    hope: float
    restarts: int


_SCREEN = 10
_FIRST = _Round(40, 2.0, 0.5, 1)
_APGD = _Round(100, 0.3, 0.1, 1)
_LATER = _Round(120, 1.0, 0.2, 2), _Round(300, 0.4, 0.1, 4), _Round(600, 0.25, 0.05, 6)

_FEWEST = 32  # A round may have this many runs, however few examples stand.
_PROBED, _PROBE_QUERIES = 0.1, 500  # The share of survivors that Square probes, and how long.
_OUTDONE = 0.1  # The share of probed examples on which Square may get closer than gradients did.
_SETTLED = 0.005  # The share of all examples that may fall in the last round.


class _Gaps:
    """The best margin so far for each example (rows) and target (columns)."""

    def __init__(self, cascade: Cascade, targets: int) -> None:
        clean = cascade.engine.clean
        self.cascade, self.scale = cascade, math.sqrt(cascade.engine.budget)
        self.clean = clean[:, 1 : targets + 1] - clean[:, :1]
        self.margins = self.clean.clone()
        self.gain = 0.0  # The largest fall of a gap in the last round.

    @property
    def gaps(self) -> Tensor:
        """What remains of each margin, as a share of what has been closed."""
        return (-self.margins / (self.margins - self.clean).clamp(min=1e-12)).clamp(0, 1e6)

    def steps(self, steps: int) -> int:
        return math.ceil(steps * self.scale)

    def chosen(self, round: _Round, *, targeted: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The example, target and restart of each run, the most hopeful first."""
        standing = self.cascade.survivors()
        gaps = self.gaps[standing] if targeted else self.gaps[standing].amin(1, keepdim=True)
        hope = max(round.hope * self.scale, self.gain)
        restarts = torch.arange(1, math.ceil(round.restarts * self.scale) + 1)
        doubt = (gaps[..., None] + min(hope, 1) / 2) * restarts
        most = math.ceil(max(round.share * len(standing), _FEWEST) * self.scale)
        # Some runs are made whatever the gaps, which mislead if the logits are squashed.
        hopeful = int((gaps < hope).sum()) * len(restarts)
        doubt[gaps >= hope] += doubt.amax() if doubt.numel() else 0
        count = min(max(hopeful, most // 4), most)
        places = doubt.flatten().argsort(stable=True)[:count]
        row, target, restart = torch.unravel_index(places, doubt.shape)
        return standing[row], target, restart

    def run(
        self, plan: Plan, steps: int, example: Tensor, target: Tensor, restart: Tensor
    ) -> Tensor:
        """Make the runs as a stage. Returns their margins, with 0 for an example that fell."""
        if not len(example):
            return torch.zeros(0)
        restarts, number = int(restart.max()) + 1, len(self.cascade.stages)
        plan = plan._replace(steps=steps, restarts=restarts, stream=f"{plan.stream}/{number}")
        length = counted(steps, "query" if plan.kind.family == "random" else "step")
        runs, examples = counted(len(example), "run"), counted(len(example.unique()), "example")
        budget = f"{length}, {runs} on {examples}"
        attempt = target * restarts + restart
        work = self.cascade.run(plan, example, attempt, measure=True, budget=budget)
        assert work.margin is not None
        return work.margin.nan_to_num(0.0)

    def spend(self, plan: Plan, round: _Round) -> None:
        """Make a round of targeted runs, and note how far they got."""
        example, target, restart = self.chosen(round, targeted=True)
        before = self.gaps
        self.note(
            example, target, self.run(plan, self.steps(round.steps), example, target, restart)
        )
        falls = (before - self.gaps).clamp(max=1)
        standing = self.cascade.survivors()
        fell = example[~torch.isin(example, standing)]
        falls = torch.cat([falls[standing].flatten(), before[fell].amin(1).clamp(max=1)])
        self.gain = float(falls.max()) if len(falls) else 0.0

    def note(self, example: Tensor, target: Tensor, margins: Tensor) -> None:
        places = example * self.margins.shape[1] + target
        self.margins.view(-1).scatter_reduce_(0, places, margins, "amax")


def run_strong(cascade: Cascade, plans: list[Plan]) -> None:
    """Run the suite, given the plans of APGD-CE, APGD-T, the annealed search and Square."""
    apgd_ce, apgd_t, anneal, square = plans
    if cascade.engine.judge.randomised:  # One pass says little of how close an example is.
        for plan in plans:
            cascade.attack(plan._replace(restarts=math.ceil(cascade.engine.budget)))
        return
    table = _Gaps(cascade, anneal.targets)
    short = table.steps(_SCREEN * (1 + cascade.threat.sparse))
    cascade.attack(apgd_ce._replace(steps=2 * short, stream="opening"))
    if cascade.radius == 0:
        return
    target, example = torch.cartesian_prod(torch.arange(anneal.targets), cascade.survivors()).T
    table.note(example, target, table.run(anneal, short, example, target, 0 * target))
    table.spend(anneal, _FIRST)
    gain = table.gain
    table.run(apgd_ce, table.steps(_APGD.steps), *table.chosen(_APGD, targeted=False))
    table.spend(apgd_t, _APGD)
    table.gain = max(table.gain, gain)
    for round in _LATER:
        standing = len(cascade.survivors())
        table.spend(anneal, round)
    if (fell := standing - len(cascade.survivors())) > max(_SETTLED * len(cascade.correct), 1):
        cascade.warnings.append(
            f"The count had not settled: {fell} images fell in the last round of annealing. A "
            "larger budget may lower it further."
        )
    _without_gradients(cascade, table, square)


def _without_gradients(cascade: Cascade, table: _Gaps, square: Plan) -> None:
    """Probe with Square. Where it does better than the gradients, they are no guide."""

    def run(queries: int, example: Tensor, restarts: int = 1) -> Tensor:
        restart, example = torch.cartesian_prod(torch.arange(restarts), example).T
        return table.run(square, table.steps(queries), example, 0 * restart, restart)

    suspect, standing = cascade.engine.suspect, cascade.survivors()
    count = len(standing) if suspect else max(int(_PROBED * len(standing)), _FEWEST)
    probed = standing[table.gaps[standing].amin(1).argsort(stable=True)[:count]]
    margins = run(_PROBE_QUERIES, probed)
    outdone = probed[margins > table.margins[probed].amax(1)]
    if len(outdone) <= max(_OUTDONE * len(probed), 0 if suspect else 3):
        outdone = outdone[torch.isin(outdone, cascade.survivors())]
        run(square.steps if suspect else 3 * _PROBE_QUERIES, outdone)
        return
    cascade.warnings.append(
        "Gradient masking is likely: Square did better than the gradients, so the strong suite "
        "gave it every image that stood. The true robustness may be lower still."
    )
    standing = cascade.survivors()
    margins = run(square.steps, standing)
    # Random search varies from run to run, so the nearest misses get more.
    near = -margins < _APGD.hope * table.scale * (margins - table.clean[standing, 0])
    run(square.steps, standing[near & torch.isin(standing, cascade.survivors())], 2)
