"""The suite for a model that may only be queried: one with labels alone, or a cap on its queries.

| The model gives                          | The attack  |
|------------------------------------------|-------------|
| Scores                                   | Square      |
| Labels, under Linf, for any wrong class  | RayS        |
| Labels, under L2 or toward another goal  | HopSkipJump |

Minimum radii are sought by labels, whatever the model gives. With a surrogate, the suite's gradient
attacks first run on that, and only their results are sent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks.budget import Budget
from ...attacks.labels import HOP_SKIP_JUMP, RAYS
from ...errors import InputError
from ...goals import MISCLASSIFICATION, Goal
from ...report.caveats import Caveat
from ...searches import Search
from ...threats import ThreatModel
from ...words import counted
from ..inputs.model import InspectedModel
from ..search.plans import Plan, plan_of
from ..search.stages import Stage
from ..search.turning import plan_on
from .cascade import Cascade, all_runs
from .checks import beyond_chance
from .suite import Suite, SuiteKind

# The queries that are kept back from a search, so that all of them together stay within the cap.
_TO_EXAMINE = 150  # The model, once.
_TO_EXAMINE_EACH = 9  # On each of the first images.
_EXAMINED_IMAGES = 32
_TO_CONFIRM = 30  # For each image: its clean pass, and the verdicts on what the search offers.
_TO_TRANSFER = 3  # For each run on the surrogate.

_FEWEST = 20  # For a search.
_KNOWN_VALUES = 2**24  # In all the images from which HopSkipJump may start.
_KNOWN_IMAGES = 256

_WEAKER = Caveat(
    "queries_only",
    "The model was only queried. That is weaker than following its own gradients, so its true "
    "robustness may be far lower.",
)


@dataclass(frozen=True, kw_only=True)
class Querying:
    """What decides the attack.

    Attributes:
        queries: The most that may be sent for each image, or None for the attack's usual number.
        images: How many there are.
        radii: At how many radii they are attacked.
        starts: More images from which HopSkipJump may start, beside the examples.
    """

    model: InspectedModel
    threat: ThreatModel
    goal: Goal
    queries: int | None
    images: int
    radii: int
    starts: Tensor | None


def for_queries(suite: Suite, querying: Querying) -> Suite:
    """The suite itself, unless the model may only be queried."""
    model, plans = querying.model, suite.plans
    if all(plan.kind.family == "transfer" for plan in plans):
        return suite
    if querying.queries is None and not model.outputs.labels:
        return suite
    minimal = any(plan.minimal for plan in plans)
    transfers = []
    if model.surrogate is not None:
        climbing = [plan for plan in plans if plan.kind.family == "gradient" and not plan.minimal]
        transfers = [plan_on(model.surrogate, plan) for plan in climbing]
        if not transfers:
            raise InputError("The surrogate would have no effect, as only queries would be made.")
    has_queries = any(plan.kind.family == "random" for plan in plans)
    if any(plan.own and plan.kind.family != "gradient" for plan in plans) or not (
        minimal or transfers or has_queries
    ):
        if querying.queries is None:
            return suite  # What needs scores is refused later.
        raise InputError(
            "With --queries the attack is chosen to fit them, so leave out --suite. For gradient "
            "attacks, give a --surrogate."
        )
    if model.randomised:
        raise InputError(
            "The model is randomised, so each verdict needs thousands of votes. That leaves no "
            "attack by labels alone or within --queries. Fix its draws, or give its logits."
        )

    plan = _plan(querying, minimal)
    steps = _steps(querying, plan, sum(each.attempts for each in transfers))
    plan = plan._replace(steps=steps)
    title = plan.kind.title + (" on labels alone" if plan.kind.family == "label" else "")
    if querying.queries is not None:
        title += f", within {counted(querying.queries, 'query')}"
    if transfers:
        title = f"Transfer and {title}"
    kind = SuiteKind(title, "", lambda threat: [], run=partial(_run, querying.starts))
    name = "minimum" if suite.name == "minimum" else "queries"
    parts = [(kind, [*transfers, plan])]
    return Suite(name, title, False, parts, [_WEAKER], followed_up=False, queried=True)


def _plan(querying: Querying, minimal: bool) -> Plan:
    threat = querying.threat
    if not minimal and not querying.model.outputs.fault:
        return plan_of(Stage("square"), threat)._replace(stream="square/0")
    if threat.order not in (2, math.inf):
        raise InputError(
            f"A search by labels alone runs under linf and l2, but the norm is {threat.norm}."
        )
    # RayS ends only at corners of the box, where few goals but a wrong class are reached.
    kind = (
        RAYS if threat.order == math.inf and querying.goal == MISCLASSIFICATION else HOP_SKIP_JUMP
    )
    if minimal:
        kind = kind._replace(minimal=True, search=partial(_search_with, kind.search, stops=False))
    stream = f"{kind.title}/{'minimum' if minimal else 0}"
    return Plan(kind.title, kind, "margin", steps=kind.steps, restarts=1, targets=0, stream=stream)


def _search_with(search: Any, threat: ThreatModel, budget: Budget, **settings: Any) -> Search:
    return search(threat, budget._replace(**settings))


def _steps(querying: Querying, plan: Plan, transfers: int) -> int:
    """The queries that are left for the search on one image at one radius."""
    if querying.queries is None:
        return plan.steps
    examining = _TO_EXAMINE + _TO_EXAMINE_EACH * min(querying.images, _EXAMINED_IMAGES)
    searches = 1 if plan.minimal else querying.radii
    kept_back = math.ceil(examining / querying.images)
    kept_back += searches * _TO_CONFIRM + querying.radii * transfers * _TO_TRANSFER
    passes = 2 if querying.model.flip else 1
    fewest = passes * (kept_back + searches * _FEWEST)
    if querying.queries < fewest:
        raise InputError(
            f"Here each threat model needs --queries of at least {fewest}, since "
            f"{passes * kept_back} go to examining the model and confirming what is found."
        )
    return (querying.queries // passes - kept_back) // searches


def _run(starts: Tensor | None, cascade: Cascade, plans: list[Plan]) -> None:
    *transfers, plan = plans
    is_later_radius = bool(cascade.stages)
    for each in transfers:
        cascade.attack(each)
    if plan.kind.family != "label":
        cascade.attack(plan)
    elif not (plan.minimal and is_later_radius):
        _attack_by_labels(cascade, _with_known_images(plan, cascade, starts))


def _attack_by_labels(cascade: Cascade, plan: Plan) -> None:
    """Warn if the search often found nothing that fools, at any distance, to move closer."""
    everyone = plan.minimal or cascade.individual
    examples = cascade.correct_examples() if everyone else cascade.survivors()
    reached = cascade.measure(plan, *all_runs(plan, examples), budget=counted(plan.steps, "query"))
    untested = int((cascade.stands(examples) & ~(reached > 0)).sum())
    if (cascade.radius or plan.minimal) and beyond_chance(untested, len(cascade.correct)):
        cascade.warnings.append(
            Caveat(
                "idle_attack",
                f"For {counted(untested, 'image')}, {plan.name} found no point at any distance "
                "that reaches the goal, so they stand untested. Add such an image to the data.",
            )
        )


def _with_known_images(plan: Plan, cascade: Cascade, starts: Tensor | None) -> Plan:
    """HopSkipJump may start from some of the examples, and from `starts`."""
    if plan.name != HOP_SKIP_JUMP.title:
        return plan
    context = cascade.context
    examples, device = context.examples, context.batching.world.device
    count = min(examples.n, _KNOWN_IMAGES, max(_KNOWN_VALUES // math.prod(examples.shape[1:]), 1))
    images = examples.images(torch.arange(count) * examples.n // count, device)
    if starts is not None:
        images = torch.cat([images, starts.to(images)])
    known = images, context.batching.locally(lambda: context.verdicts.logits(images))
    search: Callable[..., Search] = partial(_search_with, plan.kind.search, known=known)
    return plan._replace(kind=plan.kind._replace(search=search))
