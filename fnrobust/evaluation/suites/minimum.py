"""The search for each example's minimum radius, in rounds of fewer targets and longer runs.

That search anneals, or under L0 is σ-zero. Other searches then try to lower each radius: those that
come from outside, and then those that start just inside it. Each is repeated where it succeeds. If
Square or the gradients show masking, they all try every target.
"""

import math

import torch
from torch import Tensor

from ...attacks.table import NEAREST, NEAREST_BY_FAB
from ...report.caveats import Caveat
from ...threats import widest_radius
from ...words import counted
from ..inputs.threats import for_first
from ..search.gradients import SAMPLE, can_search_at_random
from ..search.plans import Plan
from ..search.stages import Stage
from .cascade import Cascade, all_runs
from .gaps import FEWEST_PROBED, OUTDONE

PLAN = Plan("minimum", NEAREST, loss="margin", steps=50, restarts=1, targets=9, stream="minimum/0")
"""Its steps stand for the whole cost, spread over the targets."""

_ALL = PLAN.targets
_ROUNDS = (15, _ALL), (50, 3), (200, 1)  # The steps at a budget of 1, and the nearest targets.
_SETTLED = 0.01  # The share of the radii that FAB may lower, before it aims at every target.
_L0_STEPS = 5  # σ-zero takes this many times the steps, as its threshold moves slowly.
_LOWERED = 0.97  # A radius that falls below this share of itself is attacked again.
_REPEATS = 3


def run_minimum(cascade: Cascade, plans: list[Plan]) -> None:
    """Search at the first radius of a curve. Later ones inherit what was found."""
    if cascade.stages:
        return
    (plan,) = plans
    search, examples = _Radii(cascade, plan.targets), cascade.correct_examples()
    length = _L0_STEPS if cascade.threat.chooses_positions else 1
    for steps, targets in _ROUNDS:
        search.lower(plan._replace(steps=length * steps), examples, targets)
    if cascade.threat.chooses_positions:
        _try_fewer_pixels(search, examples)
    else:
        _come_from_outside(search, examples)
        _try_just_inside(search, examples)
        _settle_near_misses(cascade)


class _Radii:
    """Lowers the radii, and keeps the smallest so far for each example (rows) and target."""

    def __init__(self, cascade: Cascade, targets: int) -> None:
        self.cascade = cascade
        self.by_target = torch.full((len(cascade.correct), max(targets, 1)), math.inf)

    def shrinking(self, attack: str, steps: int | None = None) -> Plan:
        """The plan of a named attack that starts just inside each example's radius."""
        return self.cascade.plan(Stage(attack, steps=steps, loss="margin"))._replace(shrinks=True)

    def lower(self, plan: Plan, examples: Tensor, targets: int) -> Tensor:
        """Attack this many of the nearest targets. Returns those whose radius fell clearly."""
        cascade = self.cascade
        if not len(examples):
            return examples
        nearest = self.by_target[examples].argsort(dim=1, stable=True)[:, :targets]
        if not plan.targets:
            nearest = torch.zeros_like(examples)[:, None]
        example, target = examples.repeat(nearest.shape[1]), nearest.T.flatten()
        plan = plan._replace(
            steps=math.ceil(plan.steps * cascade.context.budget),
            targets=min(plan.targets, targets),
            stream=f"{plan.stream}/{len(cascade.stages)}",
        )
        before = _radii(cascade)
        inside = before - 1 if cascade.threat.chooses_positions else before
        threat = cascade.threat.with_radius(inside) if plan.shrinks else None
        budget = f"{plan.budget}, on {counted(len(examples), 'example')}"
        cascade.depend_on(examples)
        found = cascade.measure(plan, example, target, budget=budget, threat=threat)
        if plan.targets:
            self.by_target[example, target] = self.by_target[example, target].fmin(found)
        return examples[_radii(cascade)[examples] < _LOWERED * before[examples]]

    def lower_repeatedly(self, plan: Plan, examples: Tensor, targets: int) -> None:
        """Repeat an attack on the examples whose radius it still lowers."""
        for _ in range(_REPEATS):
            examples = self.lower(plan, examples, targets)


def _try_fewer_pixels(search: _Radii, examples: Tensor) -> None:
    """Lower the counts that the greedy attack or Square can beat."""
    cascade = search.cascade
    search.lower_repeatedly(search.shrinking("greedy"), examples, 3)
    if can_search_at_random(cascade.threat, cascade.context.examples.shape):
        search.lower_repeatedly(search.shrinking("square", 1000), examples, 1)


def _come_from_outside(search: _Radii, examples: Tensor) -> None:
    """The searches that do well where the gradient is flat near the image."""
    cascade = search.cascade
    if cascade.context.exact.softenable is not None:
        search.lower(search.shrinking("anneal-wide", 20), examples, _ALL)
        search.lower_repeatedly(search.shrinking("anneal-wide", 50), examples, 2)
    if cascade.threat.finds_boundaries:
        fab = cascade.plan(Stage("fab-t"))._replace(kind=NEAREST_BY_FAB)
        if len(search.lower(fab, examples, 1)) > _SETTLED * len(examples):
            search.lower(fab, examples, _ALL)


def _try_just_inside(search: _Radii, examples: Tensor) -> None:
    """Lower the radii that annealing, APGD or Square can beat."""
    cascade = search.cascade
    found = cascade.threat.with_radius(_radii(cascade))
    gradients = cascade.gradients(examples[:SAMPLE], found)
    has_square = can_search_at_random(cascade.threat, cascade.context.examples.shape)
    masked = gradients.masked
    if has_square and not masked:
        probed = examples[:FEWEST_PROBED]
        lowered = search.lower(search.shrinking("square", 300), probed, 1)
        masked = len(lowered) > OUTDONE * len(probed)
    if masked:
        cascade.warnings.append(
            Caveat(
                "gradient_masking",
                "Gradient masking is likely, so the attacks of the suites lowered the minimum "
                "radii. The true radii may be smaller still.",
            )
        )

    search.lower_repeatedly(search.shrinking("anneal"), examples, _ALL if masked else 2)
    search.lower_repeatedly(search.shrinking("apgd-t"), examples, _ALL if masked else 1)
    if has_square and masked:
        search.lower_repeatedly(search.shrinking("square"), examples, 1)
    elif has_square and gradients.stuck.any():
        stuck = examples[cascade.gradients(examples, found).stuck]
        search.lower_repeatedly(search.shrinking("square"), stuck, 1)


def _settle_near_misses(cascade: Cascade) -> None:
    """Attack at the threat model's own radius the examples whose radius is barely past it.

    Training piles radii up there, closer together than the searches above can tell apart.
    """
    for stage in (Stage("anneal", restarts=2), Stage("apgd-t", loss="margin")):
        standing = cascade.survivors()
        near = standing[_LOWERED * _radii(cascade)[standing] < cascade.radius]
        if len(near):
            plan = cascade.plan(stage)
            steps = math.ceil(plan.steps * cascade.context.budget)
            plan = plan._replace(steps=steps, stream=f"{plan.stream}/minimum")
            cascade.depend_on(near)
            budget = f"{plan.budget}, on {counted(len(near), 'example')}"
            cascade.run(plan, *all_runs(plan, near), budget=budget)


def _radii(cascade: Cascade) -> Tensor:
    """Each example's smallest radius so far, or else the one that allows every image."""
    examples = cascade.context.examples
    x = examples.images(torch.arange(1), torch.device("cpu"))
    radii = widest_radius(for_first(cascade.threat, x, examples.shape), x).repeat(examples.n)
    radii[list(cascade.nearest)] = torch.tensor([find.norm for find in cascade.nearest.values()])
    return radii
