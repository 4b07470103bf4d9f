"""Attacks that are added after a suite, where it is known to have left too many examples standing.

| What the suite met                     | What is added                               |
|----------------------------------------|---------------------------------------------|
| Logits that saturate the cross-entropy | The margin, at each target                  |
| L1, with no large-radius schedule      | The APGD of `standard`                      |
| Masked gradients                       | Annealing, which softens them, and Square   |
| Some gradients that are zero or NaN    | Square                                      |
| L0 or patches, with gradients alone    | Square                                      |

An ordinary model gets none of these after `standard`.
"""

import torch
from torch import Tensor

from ...attacks.call import NOT_FINITE
from ...attacks.pixels import Pixels
from ...words import counted
from ..result import ADDED
from ..search.gradients import SAMPLE, can_search_at_random, widespread
from ..search.stages import Stage, plan_of
from .cascade import Cascade
from .named import PIXEL_QUERIES, SUITES, Suite

_SATURATED = 16.0  # From this lead, the true class's probability rounds to 1 in float32.
_MASKING, _FEWEST_MASKED = 0.02, 2
"""Gradients are masked if Square, after them, breaks more than this share and this many images."""


def follow_up(cascade: Cascade, suite: Suite) -> None:
    """Add the attacks that this model needs beside the suite's."""
    plans = [plan for plan in suite.plans if not plan.minimal and plan.kind.family != "transfer"]
    took_gradients = any(stage.backward_passes for stage in cascade.stages)
    if not (plans and took_gradients and cascade.radius) or cascade.engine.judge.randomised:
        return
    on_pixels = isinstance(cascade.threat, Pixels)
    if all(plan.loss == "ce" for plan in plans if plan.kind.family != "random"):
        stage = Stage("greedy" if on_pixels else "apgd-t", loss="margin")
        _add(cascade, stage, _saturated(cascade), "the cross-entropy saturates")
    if suite.name == "plus" and cascade.threat.sparse and not on_pixels:
        for stage in SUITES["short"].stages(cascade.threat):
            _add(cascade, stage, cascade.survivors(), "l1 needs large radii")
    gradients = cascade.gradients(cascade.survivors()[:SAMPLE])
    # AutoAttack relies on Square for such models, and its figure must stay comparable.
    outdone = _square_outdid_gradients(cascade) and not (on_pixels or suite.autoattack)
    masked = gradients.masked or outdone
    if widespread(gradients.misleading):
        cascade.warnings.append(
            "Gradient masking is likely: steps along the gradient do far less than it promises. "
            "The true robustness may be lower still."
        )
    annealed = any(plan.softens for plan in plans)
    if masked and not (on_pixels or annealed or gradients.blind.all()):
        _add(cascade, Stage("anneal"), cascade.survivors(), "the gradients are masked")
    families = {plan.kind.family for plan in plans}
    if "random" in families:
        return
    if not can_search_at_random(cascade.threat, cascade.engine.examples.shape):
        return
    standing = cascade.survivors()
    if on_pixels and "gradient" in families:
        search = Stage("square", steps=PIXEL_QUERIES)
        _add(cascade, search, standing, "gradients predict such changes poorly")
    elif masked or NOT_FINITE in cascade.warnings:
        _add(cascade, Stage("square"), standing, "the gradients are masked")
    elif gradients.stuck.any():
        stuck = standing[cascade.gradients(standing).stuck]
        _add(cascade, Stage("square"), stuck, "some gradients are zero")


def _saturated(cascade: Cascade) -> Tensor:
    """The survivors whose cross-entropy saturates, or all if many do."""
    standing, clean = cascade.survivors(), cascade.engine.clean
    saturated = clean[standing, 0] - clean[standing, 1] > _SATURATED
    return standing if widespread(saturated) else standing[saturated]


def _square_outdid_gradients(cascade: Cascade) -> bool:
    families, broken = cascade.families, 0
    for place, family in enumerate(families):
        if family == "random" and "gradient" in families[:place]:
            broken += int((cascade.broken_by == place).sum())
    return broken > max(_MASKING * len(cascade.correct), _FEWEST_MASKED)


def _add(cascade: Cascade, stage: Stage, examples: Tensor, reason: str) -> None:
    if not len(examples):
        return
    if cascade.individual:
        examples = cascade.correct.nonzero().flatten()
    plan = plan_of(stage, cascade.threat)
    targets = min(plan.targets, cascade.engine.classes - 1)
    loss = "margin" if plan.loss == "dlr" else plan.loss  # It serves any number of classes.
    plan = plan._replace(targets=targets, loss=loss, stream=f"{plan.stream}/added")
    cascade.depend_on(examples)
    attempts = torch.arange(max(targets, 1) * plan.restarts)
    cascade.run(
        plan,
        examples.repeat(len(attempts)),
        attempts.repeat_interleave(len(examples)),
        budget=f"{plan.budget}, on {counted(len(examples), 'example')}{ADDED}{reason}",
    )
