"""The `fast` suite, which spends AutoAttack's budget only where examples can still fall.

A short targeted attack shows how much of each margin can be closed. Only targets whose remaining
gap is small beside that get the full attack, which reaches further for as long as it breaks images.
This trusts the gradients, so FAB and Square then probe the closest survivors, and if they do better
the whole of `standard` runs.
"""

import math
from typing import NamedTuple

from torch import Tensor

from ...report.caveats import Caveat
from ...words import counted
from ..search.gradients import SAMPLE
from ..search.plans import Plan
from .cascade import Cascade, all_runs
from .checks import MASKING
from .gaps import OUTDONE, PROBE_QUERIES, earned_reach, gaps_of, nearest_survivors, probe_count
from .suite import run_in_turn


class _Screening(NamedTuple):
    """The steps of the short attack, and the largest gap that a full one may still close."""

    steps: int
    hopeful_gap: float


_DENSE = _Screening(steps=10, hopeful_gap=0.2)
_SPARSE = _Screening(steps=25, hopeful_gap=0.5)  # There APGD gains more from its later steps.


def run_fast(cascade: Cascade, standard: list[Plan]) -> None:
    """Run the suite, given the plans of `standard`."""
    trusted = not cascade.context.suspect
    if trusted and cascade.radius > 0:
        trusted = _run_short_stages(cascade, standard)
    if not trusted:
        cascade.warnings.append(
            Caveat(
                "full_budget",
                "The gradients could not be trusted, so the fast suite spent the whole budget of "
                "the standard one.",
            )
        )
        run_in_turn(cascade, standard)


def _run_short_stages(cascade: Cascade, standard: list[Plan]) -> bool:
    """Returns False if they showed that the gradients mislead."""
    apgd_ce, apgd_t, fab_t, square = standard
    steps, hopeful_gap = _SPARSE if cascade.threat.sparse else _DENSE
    cascade.attack(apgd_ce._replace(steps=2 * steps, restarts=1, stream="opening"))

    screen = apgd_t._replace(loss="margin", steps=steps, targets=fab_t.targets, stream="screen")
    clean_margins = cascade.context.clean.margins(screen.targets)
    margins = clean_margins.clone()
    example, target = all_runs(screen, cascade.survivors())
    margins[example, target] = cascade.measure(screen, example, target, budget=screen.budget)
    gaps = gaps_of(margins, clean_margins).nan_to_num(0.0)

    hopeful_gap = _attack_hopeful_targets(cascade, apgd_t, gaps, hopeful_gap)

    def hopeful_survivors(at_least: int = 0) -> Tensor:
        hopeful = int((gaps[cascade.survivors()].amin(1) < hopeful_gap).sum())
        return nearest_survivors(cascade, gaps, max(hopeful, at_least))

    examples = hopeful_survivors()
    budget = f"{apgd_ce.budget}, on {counted(len(examples), 'hopeful example')}"
    cascade.run(apgd_ce, *all_runs(apgd_ce, examples), budget=budget)

    count = probe_count(cascade)
    probed = hopeful_survivors(at_least=count)
    budget = f"{fab_t.steps} steps, the nearest target of {counted(len(probed), 'example')}"
    cascade.run(fab_t, probed, gaps[probed].argmin(1), budget=budget)
    broken_by_fab = int((~cascade.stands(probed)).sum())

    probed = nearest_survivors(cascade, gaps, count)
    probe = square._replace(steps=PROBE_QUERIES)
    budget = f"{PROBE_QUERIES} queries, on {counted(len(probed), 'example')}"
    by_square = cascade.measure(probe, *all_runs(probe, probed), budget=budget)
    outdone = int((by_square > margins[probed].amax(1)).sum())

    if broken_by_fab > max(MASKING * len(cascade.correct), 1):
        return False
    if not cascade.stands(probed).all() or outdone > OUTDONE * len(probed):
        return False
    return not cascade.gradients(cascade.survivors()[:SAMPLE]).masked


def _attack_hopeful_targets(cascade: Cascade, apgd_t: Plan, gaps: Tensor, reach: float) -> float:
    """Attack the gaps within a reach, and then any within what that earns. Returns the last."""
    covered = -math.inf
    while reach > covered:
        # Every example's nearest target comes first, then its second, and so on.
        standing = cascade.survivors()
        examples = nearest_survivors(cascade, gaps, int((gaps[standing].amin(1) < reach).sum()))
        sorted_gaps, targets = gaps[examples].sort(dim=1, stable=True)
        chosen = ((covered <= sorted_gaps) & (sorted_gaps < reach)).T
        example, target = examples.expand_as(chosen)[chosen], targets.T[chosen]
        budget = f"{apgd_t.steps} steps, {counted(len(example), 'hopeful target')} in all"
        cascade.run(apgd_t, example, target, budget=budget)
        covered, reach = reach, max(reach, earned_reach(cascade, gaps, examples))
    return reach
