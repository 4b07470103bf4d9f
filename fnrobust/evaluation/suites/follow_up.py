"""Attacks that are added after a suite, where it is known to have left too many examples standing.

| What the suite met                     | What is added                               |
|----------------------------------------|---------------------------------------------|
| Logits that saturate the cross-entropy | The margin, at each target                  |
| L1, with no large-radius schedule      | The APGD of `standard`                      |
| Masked gradients                       | Annealing, which softens them, and Square   |
| Some gradients that are zero or NaN    | Square                                      |
| A choice of positions, by gradients    | Square                                      |

An ordinary model gets none of these after `standard`.
"""

from torch import Tensor

from ...report.caveats import Caveat
from ...report.results import ADDED
from ...words import counted
from ..search.gradients import SAMPLE, Gradients, can_search_at_random, widespread
from ..search.stages import Stage
from .cascade import Cascade, all_runs
from .checks import NOT_FINITE, beyond_chance
from .named import PIXEL_QUERIES, SUITES
from .suite import Suite

_SATURATED = 16.0  # From this lead, the true class's probability rounds to 1 in float32.


def follow_up(cascade: Cascade, suite: Suite) -> None:
    """Add the attacks that this model needs beside the suite's."""
    if not suite.followed_up:
        return
    plans = [plan for plan in suite.plans if not plan.minimal and plan.kind.family != "transfer"]
    took_gradients = any(stage.backward_passes for stage in cascade.stages)
    if not (plans and took_gradients and cascade.radius) or cascade.context.verdicts.randomised:
        return
    threat = cascade.threat
    families = {plan.kind.family for plan in plans}

    if all(plan.loss == "ce" for plan in plans if plan.kind.family != "random"):
        stage = Stage("greedy" if threat.chooses_positions else "apgd-t", loss="margin")
        _add(cascade, stage, _saturated(cascade), "the cross-entropy saturates")
    if suite.name == "plus" and threat.sparse and not threat.chooses_positions:
        for stage in SUITES["short"].stages(threat):
            _add(cascade, stage, cascade.survivors(), "l1 needs large radii")

    gradients = cascade.gradients(cascade.survivors()[:SAMPLE])
    masked = gradients.masked or _square_shows_masking(cascade, suite)
    if widespread(gradients.misleading):
        cascade.warnings.append(
            Caveat(
                "gradient_masking",
                "Gradient masking is likely: steps along the gradient do far less than it "
                "promises. The true robustness may be lower still.",
            )
        )
    softening_may_help = not threat.chooses_positions and not gradients.blind.all()
    if masked and softening_may_help and not any(plan.softens for plan in plans):
        _add(cascade, Stage("anneal"), cascade.survivors(), "the gradients are masked")

    if "random" not in families and can_search_at_random(threat, cascade.context.examples.shape):
        _add_square(cascade, families, gradients, masked)


def _add_square(cascade: Cascade, families: set[str], gradients: Gradients, masked: bool) -> None:
    standing = cascade.survivors()
    if cascade.threat.chooses_positions and "gradient" in families:
        stage = Stage("square", steps=PIXEL_QUERIES)
        _add(cascade, stage, standing, "gradients predict such changes poorly")
    elif masked or NOT_FINITE in cascade.warnings:
        _add(cascade, Stage("square"), standing, "the gradients are masked")
    elif gradients.stuck.any():
        stuck = standing[cascade.gradients(standing).stuck]
        _add(cascade, Stage("square"), stuck, "some gradients are zero")


def _saturated(cascade: Cascade) -> Tensor:
    """The survivors whose cross-entropy saturates, or all if many do."""
    standing = cascade.survivors()
    saturated = cascade.context.clean.margin[standing] < -_SATURATED
    return standing if widespread(saturated) else standing[saturated]


def _square_shows_masking(cascade: Cascade, suite: Suite) -> bool:
    """Whether Square broke many examples that the gradient attacks before it had left."""
    if (
        suite.autoattack
    ):  # It relies on Square for such models, and its figure must stay comparable.
        return False
    if cascade.threat.chooses_positions:  # There Square leads even on ordinary models.
        return False
    broken = 0
    for place, family in enumerate(cascade.families):
        if family == "random" and "gradient" in cascade.families[:place]:
            broken += int((cascade.broken_by == place).sum())
    return beyond_chance(broken, len(cascade.correct))


def _add(cascade: Cascade, stage: Stage, examples: Tensor, reason: str) -> None:
    if not len(examples):
        return
    if cascade.individual:
        examples = cascade.correct_examples()
    plan = cascade.plan(stage)
    loss = "margin" if plan.loss == "dlr" else plan.loss  # It serves any number of classes.
    plan = plan._replace(loss=loss, stream=f"{plan.stream}/added")
    budget = f"{plan.budget}, on {counted(len(examples), 'example')}{ADDED}{reason}"
    cascade.depend_on(examples)
    cascade.run(plan, *all_runs(plan, examples), budget=budget)
