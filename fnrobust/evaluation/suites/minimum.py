"""The search for each example's minimum radius, in rounds of fewer targets and longer runs.

That search trusts the gradients, so APGD then tries just inside each radius that it found, and
Square inside some. If that or the gradients show masking, all the suites' attacks try every radius.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...attacks.table import NEAREST
from ...report.caveats import Caveat
from ...threats import widest_radius
from ...words import counted
from ..inputs.threats import for_first
from ..search.gradients import SAMPLE, can_search_at_random
from ..search.plans import Plan
from ..search.stages import Stage
from .cascade import Cascade
from .gaps import FEWEST_PROBED, OUTDONE

PLAN = Plan("minimum", NEAREST, loss="margin", steps=50, restarts=1, targets=9, stream="minimum/0")
"""Its steps stand for the whole cost, spread over the targets."""


class _Round(NamedTuple):
    """The steps of a round at a budget of 1, and how many of the nearest targets it aims at."""

    steps: int
    targets: int


_ROUNDS = _Round(steps=15, targets=9), _Round(steps=50, targets=3), _Round(steps=200, targets=1)

_APGD = Stage("apgd-t", loss="margin")
_PROBE = Stage("square", steps=300)
_LOWERED = 0.97  # A radius that falls below this share of itself is attacked again.
_REPEATS = 3


def run_minimum(cascade: Cascade, plans: list[Plan]) -> None:
    """Search at the first radius of a curve. Later ones inherit what was found."""
    if cascade.stages:
        return
    (plan,) = plans
    examples = cascade.correct_examples()
    # The smallest radius so far for each example (rows) and target (columns).
    radii = torch.full((len(cascade.correct), max(plan.targets, 1)), math.inf)
    for number, each in enumerate(_ROUNDS):
        this_round = plan._replace(
            steps=math.ceil(each.steps * cascade.context.budget),
            targets=min(each.targets, plan.targets),
            stream=f"minimum/{number}",
        )
        example, target = _runs(examples, radii.argsort(dim=1, stable=True)[:, : each.targets])
        found = cascade.measure(this_round, example, target, budget=this_round.budget)
        radii[example, target] = radii[example, target].fmin(found)
    _check_radii(cascade, examples, radii.argsort(dim=1, stable=True))


def _runs(examples: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A run at each target of these examples. `targets` has a row for every example."""
    return examples.repeat(targets.shape[1]), targets[examples].T.flatten()


def _check_radii(cascade: Cascade, examples: Tensor, targets: Tensor) -> None:
    """Lower the radii that the suites' attacks can beat. `targets` has the nearest first."""
    found = cascade.threat.with_radius(_radii(cascade))
    gradients = cascade.gradients(examples[:SAMPLE], found)
    has_square = can_search_at_random(cascade.threat, cascade.context.examples.shape)
    masked = gradients.masked
    if has_square and not masked:
        probed = examples[:FEWEST_PROBED]
        masked = len(_lower(cascade, _PROBE, probed, targets)) > OUTDONE * len(probed)

    if masked:
        cascade.warnings.append(
            Caveat(
                "gradient_masking",
                "Gradient masking is likely, so the attacks of the suites lowered the minimum "
                "radii. The true radii may be smaller still.",
            )
        )
        _lower_repeatedly(cascade, Stage("anneal"), examples, targets)
        _lower_repeatedly(cascade, _APGD, examples, targets)
        if has_square:
            _lower_repeatedly(cascade, Stage("square"), examples, targets)
        return
    _lower_repeatedly(cascade, _APGD, examples, targets[:, :1])
    if has_square and gradients.stuck.any():
        stuck = examples[cascade.gradients(examples, found).stuck]
        _lower_repeatedly(cascade, Stage("square"), stuck, targets)


def _lower_repeatedly(cascade: Cascade, stage: Stage, examples: Tensor, targets: Tensor) -> None:
    """Repeat an attack on the examples whose radius it still lowers."""
    for _ in range(_REPEATS):
        examples = _lower(cascade, stage, examples, targets)


def _lower(cascade: Cascade, stage: Stage, examples: Tensor, targets: Tensor) -> Tensor:
    """Attack from just inside each example's radius. Returns those whose radius fell clearly."""
    if not len(examples):
        return examples
    plan = cascade.plan(stage)
    plan = plan._replace(
        steps=math.ceil(plan.steps * cascade.context.budget),
        targets=min(plan.targets, targets.shape[1]),
        stream=f"{plan.stream}/minimum/{len(cascade.stages)}",
        shrinks=True,
    )
    if plan.targets:
        example, attempt = _runs(examples, targets)
    else:
        example, attempt = examples, torch.zeros_like(examples)
    before = _radii(cascade)
    budget = f"{plan.budget}, inside the radii of {counted(len(examples), 'example')}"
    cascade.depend_on(examples)
    cascade.measure(
        plan, example, attempt, budget=budget, threat=cascade.threat.with_radius(before)
    )
    return examples[_radii(cascade)[examples] < _LOWERED * before[examples]]


def _radii(cascade: Cascade) -> Tensor:
    """Each example's smallest radius so far, or else the one that allows every image."""
    examples = cascade.context.examples
    x = examples.images(torch.arange(1), torch.device("cpu"))
    radii = widest_radius(for_first(cascade.threat, x, examples.shape), x).repeat(examples.n)
    radii[list(cascade.nearest)] = torch.tensor([find.norm for find in cascade.nearest.values()])
    return radii
