"""The `strong` suite, which spends its passes where they can still change a verdict.

Short annealed searches show how much of each margin can be closed. Rounds of ever longer searches
then go to the targets whose remaining gap is smallest beside that. This trusts the gradients, so
Square probes the closest survivors, and if it does better it attacks them all.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...report.caveats import Caveat
from ...words import counted
from ..search.plans import Plan
from .cascade import Cascade
from .gaps import OUTDONE, PROBE_QUERIES, gaps_of, nearest_survivors, probe_count


class _Round(NamedTuple):
    """Runs of one length, at a budget of 1.

    Attributes:
        share: The most runs, for each example that stands.
        hopeful_gap: The largest gap that is worth a run, unless the last round closed a larger one.
        restarts: The most runs at one target.
    """

    steps: int
    share: float
    hopeful_gap: float
    restarts: int


_SCREENING_STEPS = 10  # Twice this under a sparse threat model.
_FIRST_ANNEALING = _Round(steps=40, share=2.0, hopeful_gap=0.5, restarts=1)
_APGD = _Round(steps=100, share=0.3, hopeful_gap=0.1, restarts=1)
_LATER_ANNEALING = (
    _Round(steps=120, share=1.0, hopeful_gap=0.2, restarts=2),
    _Round(steps=300, share=0.4, hopeful_gap=0.1, restarts=4),
    _Round(steps=600, share=0.25, hopeful_gap=0.05, restarts=6),
)

_FEWEST_RUNS = 32  # A round may have this many runs, however few examples stand.
_SETTLED = 0.005  # The share of all examples that may fall in the last round.


class _Runs(NamedTuple):
    """The example, the target's rank and the restart of each of some runs."""

    example: Tensor
    target: Tensor
    restart: Tensor


def _grid(examples: Tensor, *, targets: int = 1, restarts: int = 1) -> _Runs:
    """Every run on these examples, with all the first targets and restarts first."""
    grid = torch.cartesian_prod(torch.arange(targets), torch.arange(restarts), examples)
    target, restart, example = grid.T
    return _Runs(example, target, restart)


def run_strong(cascade: Cascade, plans: list[Plan]) -> None:
    """Run the suite, given the plans of APGD-CE, APGD-T, the annealed search and Square."""
    apgd_ce, apgd_t, anneal, square = plans
    if cascade.context.verdicts.randomised:  # One pass says little of how close an example is.
        for plan in plans:
            cascade.attack(plan._replace(restarts=math.ceil(cascade.context.budget)))
        return
    rounds = _Rounds(cascade, anneal.targets)
    screening = 2 * _SCREENING_STEPS if cascade.threat.sparse else _SCREENING_STEPS
    cascade.attack(apgd_ce._replace(steps=2 * rounds.scaled(screening), stream="opening"))
    if cascade.radius == 0:
        return
    every_target = _grid(cascade.survivors(), targets=max(anneal.targets, 1))
    rounds.note(every_target, rounds.run(anneal, screening, every_target))

    gain = rounds.spend(anneal, _FIRST_ANNEALING, last_gain=0.0)
    rounds.run(apgd_ce, _APGD.steps, rounds.choose(_APGD, gain, targeted=False))
    gain = max(gain, rounds.spend(apgd_t, _APGD, gain))
    for each in _LATER_ANNEALING:
        standing = len(cascade.survivors())
        gain = rounds.spend(anneal, each, gain)
    fell_last = standing - len(cascade.survivors())
    if fell_last > max(_SETTLED * len(cascade.correct), 1):
        cascade.warnings.append(
            Caveat(
                "not_settled",
                f"The count had not settled: {fell_last} images fell in the last round of "
                "annealing. A larger budget may lower it further.",
            )
        )
    _probe_with_square(cascade, rounds, square)


class _Rounds:
    """Chooses and makes rounds of runs, from the best margin so far of each example and target."""

    def __init__(self, cascade: Cascade, targets: int) -> None:
        self.cascade = cascade
        # Both the number of runs and their length grow with the budget.
        self.scale = math.sqrt(cascade.context.budget)
        self.clean_margins = cascade.context.clean.margins(targets)
        self.margins = self.clean_margins.clone(memory_format=torch.contiguous_format)

    def gaps(self) -> Tensor:
        return gaps_of(self.margins, self.clean_margins).clamp(0, 1e6)

    def scaled(self, count: float) -> int:
        return math.ceil(count * self.scale)

    def choose(self, round: _Round, last_gain: float, *, targeted: bool) -> _Runs:
        """The runs of a round, the most hopeful first."""
        standing = self.cascade.survivors()
        gaps = self.gaps()[standing]
        if not targeted:
            gaps = gaps.amin(1, keepdim=True)
        hopeful_gap = max(round.hopeful_gap * self.scale, last_gain)
        restarts = self.scaled(round.restarts)

        # A run's cost grows with its gap and with each restart. Hopeless runs come last.
        cost = (gaps[..., None] + min(hopeful_gap, 1) / 2) * torch.arange(1, restarts + 1)
        if cost.numel():
            cost[gaps >= hopeful_gap] += cost.amax()

        most = self.scaled(max(round.share * len(standing), _FEWEST_RUNS))
        hopeful = int((gaps < hopeful_gap).sum()) * restarts
        # Some runs are made whatever the gaps, which mislead if the logits are squashed.
        count = min(max(hopeful, most // 4), most)
        cheapest = cost.flatten().argsort(stable=True)[:count]
        row, target, restart = torch.unravel_index(cheapest, cost.shape)
        return _Runs(standing[row], target, restart)

    def run(self, plan: Plan, steps: int, runs: _Runs) -> Tensor:
        """Make the runs as a stage. Returns their margins, with 0 for an example that fell."""
        if not len(runs.example):
            return torch.zeros(0)
        plan = plan._replace(
            steps=self.scaled(steps),
            restarts=int(runs.restart.max()) + 1,
            stream=f"{plan.stream}/{len(self.cascade.stages)}",
        )
        budget = (
            f"{counted(plan.steps, plan.step_word)}, {counted(len(runs.example), 'run')} on "
            f"{counted(len(runs.example.unique()), 'example')}"
        )
        attempt = runs.target * plan.restarts + runs.restart
        return self.cascade.measure(plan, runs.example, attempt, budget=budget).nan_to_num(0.0)

    def note(self, runs: _Runs, margins: Tensor) -> None:
        """Keep the highest margin of each example and target."""
        places = runs.example * self.margins.shape[1] + runs.target
        self.margins.view(-1).scatter_reduce_(0, places, margins, "amax")

    def spend(self, plan: Plan, round: _Round, last_gain: float) -> float:
        """Make a round of targeted runs. Returns its gain: the largest fall of a gap, up to 1."""
        runs = self.choose(round, last_gain, targeted=True)
        before = self.gaps()
        self.note(runs, self.run(plan, round.steps, runs))
        of_survivors = (before - self.gaps())[self.cascade.survivors()].flatten()
        fallen = runs.example[~self.cascade.stands(runs.example)]
        falls = torch.cat([of_survivors, before[fallen].amin(1)]).clamp(max=1)
        return float(falls.max()) if len(falls) else 0.0


def _probe_with_square(cascade: Cascade, rounds: _Rounds, square: Plan) -> None:
    """Where Square does better than the gradients, they are no guide, so it gets more."""
    suspect = cascade.context.suspect
    count = len(cascade.survivors()) if suspect else probe_count(cascade)
    probed = nearest_survivors(cascade, rounds.gaps(), count)
    margins = rounds.run(square, PROBE_QUERIES, _grid(probed))
    outdone = probed[margins > rounds.margins[probed].amax(1)]
    by_chance = 0 if suspect else 3
    if len(outdone) <= max(OUTDONE * len(probed), by_chance):
        queries = square.steps if suspect else 3 * PROBE_QUERIES
        rounds.run(square, queries, _grid(outdone[cascade.stands(outdone)]))
        return

    cascade.warnings.append(
        Caveat(
            "gradient_masking",
            "Gradient masking is likely: Square did better than the gradients, so the strong suite "
            "gave it every image that stood. The true robustness may be lower still.",
        )
    )
    standing = cascade.survivors()
    margins = rounds.run(square, square.steps, _grid(standing))
    # Random search varies from run to run, so the nearest misses get more.
    gaps = gaps_of(margins, rounds.clean_margins[standing, 0])
    near_misses = standing[(gaps < _APGD.hopeful_gap * rounds.scale) & cascade.stands(standing)]
    rounds.run(square, square.steps, _grid(near_misses, restarts=2))
