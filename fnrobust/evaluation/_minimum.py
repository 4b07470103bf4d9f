"""The search for each example's minimum radius, in rounds of fewer targets and longer runs."""

import math

import torch

from ..attacks._anneal import nearest_for_evaluation
from ..attacks._tables import AttackKind
from ._cascade import Cascade
from ._stages import Plan

_KIND = AttackKind("", search=nearest_for_evaluation, loss="margin")

PLAN = Plan("minimum", _KIND, None, True, "margin", 50, 1, 9, 1, False, "minimum/0")
"""Its steps stand for the whole cost, spread over the targets."""

_ROUNDS = (15, 9), (50, 3), (200, 1)
"""The steps of a round at a budget of 1, and how many of the nearest targets it aims at."""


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
