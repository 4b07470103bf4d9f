"""A suite as it runs on a randomised model, where one pass says little of the majority vote."""

from ...attacks import ThreatModel
from ...attacks.pixels import Pixels
from ..engine.votes import ERROR_RATE
from ..search.stages import Plan, Stage, plan_of
from .named import SUITES, Suite, SuiteKind, qualified

_PASSES = 20
_TARGETED_STEPS = 40
_REPLACED = "standard", "fast", "short", "plus"


def averaged(suite: Suite, threat: ThreatModel, classes: int) -> Suite:
    """The suite with each gradient averaged over passes, unless a stage sets its own number.

    APGD goes back to its best point, which under noise is the luckiest. Annealing does not, so in
    the suites that come from AutoAttack it takes the place of APGD-T and of FAB.
    """
    replaced = [] if isinstance(threat, Pixels) else [SUITES[name] for name in _REPLACED]
    parts: list[tuple[SuiteKind, list[Plan]]] = []
    for place, (kind, plans) in enumerate(suite.parts):
        if kind in replaced and plans[0].kind.family == "gradient":
            anneal = plan_of(Stage("anneal", targets=min(classes - 1, 9)), threat)
            squares = [plan for plan in plans if plan.kind.family == "random"]
            first = plans[0]._replace(restarts=1)
            plans = [first, anneal._replace(stream=f"anneal/averaged/{place}"), *squares]
            kind = SUITES["rand"]
        parts.append((kind, [_averaged(plan) for plan in plans]))
    adapted = suite._replace(parts=parts, warnings=[*suite.warnings, _warning(suite)])
    if adapted.plans == suite.plans:
        return adapted
    return qualified(adapted, "adapted to a randomised model")


def _averaged(plan: Plan) -> Plan:
    if plan.kind.family != "gradient" or plan.eot > 1:
        return plan
    steps = min(plan.steps, _TARGETED_STEPS) if plan.targets else plan.steps
    return plan._replace(eot=_PASSES, steps=steps)


def _warning(suite: Suite) -> str:
    text = "The model is randomised, so its prediction is a majority vote."
    if not suite.plans:
        return text
    text += (
        " An image counts as broken only if fresh votes confirm that, at an error rate of "
        f"{ERROR_RATE:.1%} for each candidate. One whose vote is too close to call stands."
    )
    if not any(
        plan.eot > 1 or plan.kind.family in ("gradient", "transfer") for plan in suite.plans
    ):
        text += " Attacks that do not average over passes overrate such a model."
    return text
