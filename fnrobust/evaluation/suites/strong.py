"""The `strong` suite, which learns which searches work on the model.

Each search in turn makes rounds of ever longer runs, on the images that the others left. It keeps
a gap for each image and target: the share of the way that its own best run has still to go. One
rule chooses the runs of a round:

    A search attacks every gap within its reach. The reach halves with each round, but is at least
    twice the widest gap from which the last round broke an image.

Its last round is repeated for as long as that breaks images. So other images can only add to an
image's runs, and as the draws are keyed by its pixels, it gets every run that it would get alone.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...report.caveats import Caveat
from ...words import counted
from ..search.plans import Plan
from ..search.stages import Stage
from .cascade import Cascade
from .gaps import OUTDONE, earned_reach


class _Round(NamedTuple):
    """The length of its runs at a budget of 1, and how many go to one target."""

    steps: int
    restarts: int = 1


_ROUNDS = {
    "apgd-ce": [_Round(20), _Round(100)],
    "anneal-wide": [_Round(12), _Round(40), _Round(150, 2)],
    "anneal": [
        _Round(12),
        _Round(60),
        _Round(200, 2),
        _Round(500, 2),
        _Round(800, 4),
        _Round(800, 12),
    ],
    "apgd-t": [_Round(10), _Round(100)],
    "fab-t": [_Round(12), _Round(100)],
    "square": [_Round(400), _Round(1500), _Round(5000)],
}

_MOST_REPEATS = 4
_BY_CHANCE = 3  # The images on which Square may lead before that is a sign of masking.


def run_strong(cascade: Cascade, plans: list[Plan]) -> None:
    """Run the suite, given the plans of APGD-CE, APGD-T, the annealed search and Square."""
    context = cascade.context
    if context.verdicts.randomised:  # One pass says little of how close an example is.
        for plan in plans:
            cascade.attack(plan._replace(restarts=math.ceil(context.budget)))
        return
    apgd_ce, apgd_t, anneal, square = plans
    searches = [apgd_ce, anneal, apgd_t]
    if context.exact.softenable is not None:
        searches.insert(1, cascade.plan(Stage("anneal-wide")))
    if cascade.threat.finds_boundaries:
        searches.append(cascade.plan(Stage("fab-t")))

    by_gradients = torch.ones(len(cascade.correct))
    for plan in searches:
        search = _Search(cascade, plan)
        search.begin()
        by_gradients = by_gradients.minimum(search.gaps.amin(1))
        search.go_on()

    # Where Square begins better than every gradient did, it is all there is, so it gets each round.
    search, standing = _Search(cascade, square), cascade.survivors()
    search.begin()
    outdone = standing[search.gaps[standing, 0] <= by_gradients[standing]]
    search.gaps[outdone] = 0
    search.go_on()
    if len(outdone) > max(OUTDONE * len(standing), _BY_CHANCE):
        cascade.warnings.append(
            Caveat(
                "gradient_masking",
                f"Gradient masking is likely: Square came closer than gradients on {len(outdone)} "
                f"of {len(standing)} images. The true robustness may be lower still.",
            )
        )


class _Search:
    """One search on its way through its rounds.

    Attributes:
        gaps: For each example and target, from 1 (no nearer than the clean image) to 0 (broken).
        earned: The reach that its last round earned, which is 0 if that broke nothing.
    """

    def __init__(self, cascade: Cascade, plan: Plan) -> None:
        self.cascade = cascade
        self.plan = plan
        self.rounds = _ROUNDS[plan.name]
        self.scale = math.sqrt(cascade.context.budget)  # Of both the steps and the reach.
        self.clean_margins = cascade.context.clean.margins(plan.targets)
        self.gaps = torch.ones(self.clean_margins.shape)
        self.earned = 0.0

    def begin(self) -> None:
        """Make the first round, at every target of every survivor."""
        self._run(0, reach=1.0)

    def go_on(self) -> None:
        """Make the other rounds, and repeat the last while it breaks images."""
        for number in range(1, len(self.rounds)):
            self._run(number, self._reach(number))
        last = len(self.rounds) - 1
        for repeat in range(1, _MOST_REPEATS + 1):
            if self.earned:
                self._run(last, self._reach(last + repeat), repeat)
        if self.earned and len(self.cascade.survivors()):
            self.cascade.warnings.append(
                Caveat(
                    "not_settled",
                    f"The count had not settled: images still fell in the last round of "
                    f"{self.plan.name}. A larger budget may lower it further.",
                )
            )

    def _reach(self, number: int) -> float:
        return max(self.scale / 2**number, self.earned)

    def _run(self, number: int, reach: float, repeat: int = 0) -> None:
        """Make a round as one stage, with the narrowest gaps first."""
        cascade, (steps, restarts) = self.cascade, self.rounds[number]
        standing = cascade.survivors()
        gaps, places = self.gaps[standing].flatten().sort(stable=True)
        row, target = torch.unravel_index(places[gaps <= reach], self.gaps.shape)
        self.earned = 0.0
        if not len(row):
            return
        example, target = standing[row].repeat(restarts), target.repeat(restarts)
        restart = torch.arange(restarts).repeat_interleave(len(row)) + repeat * restarts
        plan = self.plan._replace(
            steps=math.ceil(steps * self.scale),
            restarts=(repeat + 1) * restarts,
            stream=f"{self.plan.stream}/{number}/{repeat}",
            keyed_by_image=True,
        )
        budget = (
            f"{counted(plan.steps, plan.step_word)}, {counted(len(example), 'run')} on "
            f"{counted(len(row.unique()), 'example')}"
        )
        cascade.depend_on(example)
        measured = cascade.measure(plan, example, target * plan.restarts + restart, budget=budget)
        self.earned = earned_reach(cascade, self.gaps, standing)
        self._note(example, target, measured)

    def _note(self, example: Tensor, target: Tensor, measured: Tensor) -> None:
        if self.plan.kind.family == "boundary":  # It comes from outside, and measures a distance.
            gaps = measured - 1
        else:
            gaps = measured / self.clean_margins[example, target]
        places = example * self.gaps.shape[1] + target
        self.gaps.view(-1).scatter_reduce_(0, places, gaps.nan_to_num(0.0).clamp(0, 1), "amin")
