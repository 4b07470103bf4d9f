"""The search for each example's minimum radius, in rounds of fewer targets and longer runs.

That search trusts the gradients, so APGD then tries just inside each radius that it found, and
Square inside some. If that or the gradients show masking, all the suites' attacks try every radius.
"""

import math

import torch
from torch import Tensor

from ...attacks.table import NEAREST
from ...attacks.threat import bounds
from ...words import counted
from ..inputs.threats import for_examples, on_device
from ..search.gradients import SAMPLE, can_search_at_random
from ..search.stages import Plan, Stage, plan_of
from .cascade import Cascade

_KIND = NEAREST

PLAN = Plan("minimum", _KIND, None, True, "margin", 50, 1, 9, 1, False, "minimum/0")
"""Its steps stand for the whole cost, spread over the targets."""

_ROUNDS = (15, 9), (50, 3), (200, 1)
"""The steps of a round at a budget of 1, and how many of the nearest targets it aims at."""

_APGD = Stage("apgd-t", loss="margin")
_PROBE, _PROBED = Stage("square", steps=300), 32
_OUTDONE = 0.1  # The share of probed examples whose radius Square may lower.
_LOWERED = 0.97  # A radius that falls below this share of itself is attacked again.
_REPEATS = 3


def run_minimum(cascade: Cascade, plans: list[Plan]) -> None:
    """Search at the first radius of a curve. Later ones inherit what was found."""
    if cascade.stages:
        return
    (plan,), examples = plans, cascade.correct.nonzero().flatten()
    radii = torch.full((len(examples), plan.targets), math.inf)
    for number, (steps, targets) in enumerate(_ROUNDS):
        ranks = radii.argsort(dim=1, stable=True)[:, :targets].T
        rows = torch.arange(len(examples)).expand_as(ranks).flatten()
        steps = math.ceil(steps * cascade.engine.budget)
        work = cascade.run(
            plan._replace(steps=steps, stream=f"minimum/{number}"),
            examples[rows],
            ranks.flatten(),
            measure=True,
            budget=plan._replace(steps=steps, targets=len(ranks)).budget,
        )
        assert work.margin is not None
        radii[rows, ranks.flatten()] = radii[rows, ranks.flatten()].fmin(work.margin)
    targets_by_radius = torch.zeros(len(cascade.correct), plan.targets, dtype=torch.int64)
    targets_by_radius[examples] = radii.argsort(dim=1, stable=True)
    _check_radii(cascade, examples, targets_by_radius)


def _check_radii(cascade: Cascade, examples: Tensor, targets: Tensor) -> None:
    """Lower the radii that the suites' attacks can beat. `targets` has the nearest first."""
    found = cascade.threat.with_radius(_radii(cascade))
    gradients = cascade.gradients(examples[:SAMPLE], found)
    has_square = can_search_at_random(cascade.threat, cascade.engine.examples.shape)
    squares = [Stage("square")] if has_square else []
    masked = gradients.masked
    if has_square and not masked:
        probed = examples[:_PROBED]
        masked = len(_shrink(cascade, _PROBE, probed, targets)) > _OUTDONE * len(probed)
    if masked:
        cascade.warnings.append(
            "Gradient masking is likely, so the attacks of the suites lowered the minimum radii. "
            "The true radii may be smaller still."
        )
        _settle(cascade, [Stage("anneal"), _APGD, *squares], examples, targets)
        return
    _settle(cascade, [_APGD], examples, targets[:, :1])
    if gradients.stuck.any():
        _settle(cascade, squares, examples[cascade.gradients(examples, found).stuck], targets)


def _settle(cascade: Cascade, stages: list[Stage], examples: Tensor, targets: Tensor) -> None:
    """Repeat each attack on the examples whose radius it still lowers."""
    for stage in stages:
        lowered = examples
        for _ in range(_REPEATS):
            lowered = _shrink(cascade, stage, lowered, targets)


def _shrink(cascade: Cascade, stage: Stage, examples: Tensor, targets: Tensor) -> Tensor:
    """Attack from just inside each example's radius. Returns those whose radius fell clearly."""
    if not len(examples):
        return examples
    plan, radii = plan_of(stage, cascade.threat), _radii(cascade)
    attempts = targets[examples].T if plan.targets else torch.zeros_like(examples)[None]
    plan = plan._replace(
        steps=math.ceil(plan.steps * cascade.engine.budget),
        targets=len(attempts) if plan.targets else 0,
        stream=f"{plan.stream}/minimum/{len(cascade.stages)}",
        shrinks=True,
    )
    cascade.depend_on(examples)
    cascade.run(
        plan,
        examples.repeat(len(attempts)),
        attempts.flatten(),
        measure=True,
        threat=cascade.threat.with_radius(radii),
        budget=f"{plan.budget}, inside the radii of {counted(len(examples), 'example')}",
    )
    return examples[_radii(cascade)[examples] < _LOWERED * radii[examples]]


def _radii(cascade: Cascade) -> Tensor:
    """Each example's smallest radius so far, or else the one that allows every image."""
    examples = cascade.engine.examples
    x = examples.images(torch.arange(1), torch.device("cpu"))
    threat = on_device(for_examples(cascade.threat, torch.arange(1), examples.shape), x.device)
    low, high = bounds(threat, x)
    radii = threat.size(torch.zeros_like(x) + (high - low)).repeat(examples.n)
    radii[list(cascade.nearest)] = torch.tensor([find.norm for find in cascade.nearest.values()])
    return radii
