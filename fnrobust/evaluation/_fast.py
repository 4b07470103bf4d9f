"""The `fast` suite, which spends AutoAttack's budget only where examples can still fall.

A short targeted attack shows how much of each gap between two logits can be closed. Only targets
whose remaining gap is small beside that get the full attack. This trusts the gradients, so FAB
and Square then probe the closest survivors, and if they do better the whole of `standard` runs.
"""

import torch
from torch import Tensor

from ._campaign import Campaign
from ._checks import MASKING
from ._suites import Plan

_SCREEN_STEPS = {"linf": 10, "l2": 10, "l1": 25}
_HOPE = {"linf": 0.2, "l2": 0.2, "l1": 0.5}
"""The largest gap that a full attack may still close, as a share of what the short one closed."""

_PROBED = 32  # The fewest examples to probe. With more survivors, a tenth of them.
_PROBE_QUERIES = 500
_OUTDONE = 0.1  # The share of probed examples on which Square may get closer than gradients did.


def run_fast(campaign: Campaign, standard: list[Plan], clean: Tensor, suspect: bool) -> None:
    """Run the suite, given the plans of `standard`.

    Args:
        clean: The logits of each example's likeliest classes, in order.
        suspect: The model is already known to mask its gradients, or to be random.
    """
    if suspect or (campaign.threat.eps > 0 and not _shortcut(campaign, standard, clean)):
        campaign.warnings.append(
            "The gradients could not be trusted, so the fast suite spent the whole budget of the "
            "standard one."
        )
        for plan in standard:
            campaign.attack(plan)


def _shortcut(campaign: Campaign, standard: list[Plan], clean: Tensor) -> bool:
    """Run the short stages. False if they showed that gradients mislead."""
    apgd_ce, apgd_t, fab_t, square = standard
    norm = campaign.threat.norm
    steps, targets = _SCREEN_STEPS[norm], fab_t.targets
    campaign.attack(apgd_ce._replace(steps=2 * steps, restarts=1, stream="opening"))
    examples = campaign.survivors()
    screen = apgd_t._replace(loss="margin", steps=steps, targets=targets, stream="screen")
    margins = campaign.attack(screen, measure=True).margin
    assert margins is not None
    margins = margins.view(targets, len(examples)).T
    closed = margins - (clean[examples, 1 : targets + 1] - clean[examples, :1])
    gap = (-margins / closed.clamp(min=1e-12)).nan_to_num(0.0)
    rows = torch.zeros(len(clean), dtype=torch.int64).index_put(
        (examples,), torch.arange(len(examples))
    )

    def closest(least: int = 0) -> Tensor:
        """The hopeful survivors, or `least` if those are fewer."""
        standing = campaign.survivors()
        gaps = gap[rows[standing]].amin(1)
        count = max(int((gaps < _HOPE[norm]).sum()), least)
        return standing[gaps.argsort(stable=True)[:count]]

    hopeful = closest()
    gaps, order = gap[rows[hopeful]].sort(dim=1, stable=True)
    chosen = (gaps < _HOPE[norm]).T
    lanes = hopeful.expand(targets, -1)[chosen], order.T[chosen]
    campaign.run(
        apgd_t, *lanes, budget=f"{apgd_t.steps} steps, {len(lanes[0])} hopeful targets in all"
    )
    hopeful = closest()
    campaign.run(
        apgd_ce,
        hopeful.repeat(apgd_ce.restarts),
        torch.arange(apgd_ce.restarts).repeat_interleave(len(hopeful)),
        budget=f"{apgd_ce.budget}, on {len(hopeful)} hopeful examples",
    )

    count = max(_PROBED, len(campaign.survivors()) // 10)
    probed = closest(count)
    budget = f"{fab_t.steps} steps, the nearest target of {len(probed)} examples"
    by_fab = campaign.run(fab_t, probed, gap[rows[probed]].argmin(1), budget=budget)
    probed = closest(count)[:count]
    by_square = campaign.run(
        square._replace(steps=_PROBE_QUERIES),
        probed,
        torch.zeros_like(probed),
        measure=True,
        budget=f"{_PROBE_QUERIES} queries, on {len(probed)} examples",
    )
    assert by_square.margin is not None
    outdone = int((by_square.margin > margins[rows[probed]].amax(1)).sum())
    misled = by_square.finds or len(by_fab.finds) > max(MASKING * len(clean), 1)
    return not misled and outdone <= _OUTDONE * len(probed)
