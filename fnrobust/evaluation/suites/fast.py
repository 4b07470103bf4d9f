"""The `fast` suite, which spends AutoAttack's budget only where examples can still fall.

A short targeted attack shows how much of each gap between two logits can be closed. Only targets
whose remaining gap is small beside that get the full attack. This trusts the gradients, so FAB
and Square then probe the closest survivors, and if they do better the whole of `standard` runs.
"""

import torch
from torch import Tensor

from ...words import counted
from ..search.gradients import SAMPLE
from ..search.stages import Plan
from .cascade import Cascade
from .checks import MASKING

_DENSE, _SPARSE = (10, 0.2), (25, 0.5)
"""The steps of the short attack, and the largest gap that a full one may still close, as a share of
what the short one closed. Under a sparse threat model, APGD gains more from its later steps."""

_PROBED = 32  # The fewest examples to probe. With more survivors, a tenth of them.
_PROBE_QUERIES = 500
_OUTDONE = 0.1  # The share of probed examples on which Square may get closer than gradients did.


def run_fast(cascade: Cascade, standard: list[Plan]) -> None:
    """Run the suite, given the plans of `standard`."""
    if cascade.engine.suspect or (cascade.radius > 0 and not _shortcut(cascade, standard)):
        cascade.warnings.append(
            "The gradients could not be trusted, so the fast suite spent the whole budget of the "
            "standard one."
        )
        for plan in standard:
            cascade.attack(plan)


def _shortcut(cascade: Cascade, standard: list[Plan]) -> bool:
    """Run the short stages. False if they showed that gradients mislead."""
    apgd_ce, apgd_t, fab_t, square = standard
    steps, hope = _SPARSE if cascade.threat.sparse else _DENSE
    clean, targets = cascade.engine.clean, fab_t.targets
    cascade.attack(apgd_ce._replace(steps=2 * steps, restarts=1, stream="opening"))
    examples = cascade.survivors()
    screen = apgd_t._replace(loss="margin", steps=steps, targets=targets, stream="screen")
    margins = cascade.attack(screen, measure=True).margin
    assert margins is not None
    margins = margins.view(targets, len(examples)).T
    closed = margins - (clean[examples, 1 : targets + 1] - clean[examples, :1])
    gap = (-margins / closed.clamp(min=1e-12)).nan_to_num(0.0)
    rows = torch.zeros(len(clean), dtype=torch.int64).index_put(
        (examples,), torch.arange(len(examples))
    )

    def closest(least: int = 0) -> Tensor:
        """The hopeful survivors, or `least` if those are fewer."""
        standing = cascade.survivors()
        gaps = gap[rows[standing]].amin(1)
        count = max(int((gaps < hope).sum()), least)
        return standing[gaps.argsort(stable=True)[:count]]

    hopeful = closest()
    gaps, order = gap[rows[hopeful]].sort(dim=1, stable=True)
    chosen = (gaps < hope).T
    runs = hopeful.expand(targets, -1)[chosen], order.T[chosen]
    cascade.run(
        apgd_t,
        *runs,
        budget=f"{apgd_t.steps} steps, {counted(len(runs[0]), 'hopeful target')} in all",
    )
    hopeful = closest()
    cascade.run(
        apgd_ce,
        hopeful.repeat(apgd_ce.restarts),
        torch.arange(apgd_ce.restarts).repeat_interleave(len(hopeful)),
        budget=f"{apgd_ce.budget}, on {counted(len(hopeful), 'hopeful example')}",
    )

    count = max(_PROBED, len(cascade.survivors()) // 10)
    probed = closest(count)
    budget = f"{fab_t.steps} steps, the nearest target of {counted(len(probed), 'example')}"
    by_fab = cascade.run(fab_t, probed, gap[rows[probed]].argmin(1), budget=budget)
    probed = closest(count)[:count]
    by_square = cascade.run(
        square._replace(steps=_PROBE_QUERIES),
        probed,
        torch.zeros_like(probed),
        measure=True,
        budget=f"{_PROBE_QUERIES} queries, on {counted(len(probed), 'example')}",
    )
    assert by_square.margin is not None
    outdone = int((by_square.margin > margins[rows[probed]].amax(1)).sum())
    misled = by_square.finds or len(by_fab.finds) > max(MASKING * len(clean), 1)
    if misled or outdone > _OUTDONE * len(probed):
        return False
    return not cascade.gradients(cascade.survivors()[:SAMPLE]).masked
