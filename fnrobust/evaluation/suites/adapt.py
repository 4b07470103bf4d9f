"""Fitting a suite to a goal, to a model with few classes, and to a randomised model."""

from ...goals import Goal
from ...report.caveats import Caveat
from ...threats import ThreatModel
from ..engine.votes import ERROR_RATE
from ..search.plans import Plan, plan_of
from ..search.stages import Stage
from .named import SUITES
from .suite import Suite, SuiteKind, qualified

_EOT_PASSES = 20
_TARGETED_STEPS = 40  # The most steps of an averaged run with a target.
_FROM_AUTOATTACK = "standard", "fast", "short", "plus"


def fit(suite: Suite, goal: Goal, classes: int, targets: int) -> Suite:
    """The suite for a model with this many outputs, and a goal with this many targets.

    No stage is dropped. One whose loss the goal lacks climbs the margin, and a targeted one runs
    without a target if the goal has none. The suite then says so, and is not called AutoAttack.
    """
    parts = []
    warnings = []
    for kind, plans in suite.parts:
        fitted = [plan.fitted(goal, classes, targets) for plan in plans]
        parts.append((kind, fitted))
        for asked, plan in zip(plans, fitted, strict=True):
            warnings += _changes(asked, plan, goal, classes)
    suite = suite._replace(parts=parts, warnings=[*warnings, *suite.warnings])
    return qualified(suite, "non-standard") if warnings else suite


def _changes(asked: Plan, plan: Plan, goal: Goal, classes: int) -> list[Caveat]:
    """Warnings for what a plan lost in being fitted."""
    warnings = []
    if plan.loss != asked.loss and asked.loss in goal.losses:
        warnings.append(
            f"With {classes} classes the {str(asked.loss).upper()} loss is undefined, so "
            f"{plan.name} used the margin. The result is non-standard."
        )
    elif plan.loss != asked.loss:
        warnings.append(
            f"The goal {goal.name} has no {asked.loss} loss, so {plan.name} used its margin."
        )
    if asked.targets and not plan.targets:
        warnings.append(f"The goal {goal.name} has no targets, so {plan.name} ran without any.")
    return [Caveat("nonstandard_suite", text) for text in warnings]


def averaged(suite: Suite, threat: ThreatModel, targets: int) -> Suite:
    """The suite for a randomised model, where one pass says little of the majority vote.

    Each gradient is averaged over passes, unless a stage sets its own number. APGD goes back to its
    best point, which under noise is the luckiest. Annealing does not, so in the suites that come
    from AutoAttack it takes the place of APGD-T and of FAB.
    """
    from_autoattack = [SUITES[name] for name in _FROM_AUTOATTACK]
    parts: list[tuple[SuiteKind, list[Plan]]] = []
    for place, (kind, plans) in enumerate(suite.parts):
        if kind in from_autoattack and plans[0].kind.family == "gradient":
            anneal = plan_of(Stage("anneal"), threat)
            anneal = anneal._replace(
                targets=min(anneal.targets, targets), stream=f"anneal/averaged/{place}"
            )
            squares = [plan for plan in plans if plan.kind.family == "random"]
            kind, plans = SUITES["rand"], [plans[0]._replace(restarts=1), anneal, *squares]
        parts.append((kind, [_with_eot(plan) for plan in plans]))
    adapted = suite._replace(parts=parts, warnings=[*suite.warnings, _warning_of_votes(suite)])
    if adapted.plans == suite.plans:
        return adapted
    return qualified(adapted, "adapted to a randomised model")


def _with_eot(plan: Plan) -> Plan:
    if plan.kind.family != "gradient" or plan.eot > 1:
        return plan
    steps = min(plan.steps, _TARGETED_STEPS) if plan.targets else plan.steps
    return plan._replace(eot=_EOT_PASSES, steps=steps)


def _warning_of_votes(suite: Suite) -> Caveat:
    text = "The model is randomised, so its prediction is a majority vote."
    if not suite.plans:
        return Caveat("randomised_model", text)
    text += (
        " An image counts as broken only if fresh votes confirm that, at an error rate of "
        f"{ERROR_RATE:.1%} for each candidate. One whose vote is too close to call stands."
    )
    if not any(
        plan.eot > 1 or plan.kind.family in ("gradient", "transfer") for plan in suite.plans
    ):
        text += " Attacks that do not average over passes overrate such a model."
        return Caveat("unaveraged_attacks", text)
    return Caveat("randomised_model", text)
