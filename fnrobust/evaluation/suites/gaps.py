"""How close the attacks have come to breaking each example, which tells a suite where to go on."""

import torch
from torch import Tensor

from .cascade import Cascade

PROBE_QUERIES = 500
"""Of the short run of Square with which a suite tests whether the gradients can be trusted."""

OUTDONE = 0.1
"""The share of probed examples on which Square may get closer than the gradients did."""

FEWEST_PROBED = 32

_IGNORED = 0.001  # The share of all examples that may fall to an attack and teach nothing.


def earned_reach(cascade: Cascade, gaps: Tensor, attacked: Tensor) -> float:
    """Twice the widest gap from which one of the attacked examples fell, or 0 if none did."""
    fallen = attacked[~cascade.stands(attacked)]
    closed = gaps[fallen].amin(1).sort(descending=True).values
    ignored = int(_IGNORED * len(gaps))
    return max(2 * float(closed[ignored]), 1e-6) if len(closed) > ignored else 0.0


def probe_count(cascade: Cascade) -> int:
    """How many examples to probe: a tenth of the survivors, but not too few to tell."""
    return max(len(cascade.survivors()) // 10, FEWEST_PROBED)


def gaps_of(margins: Tensor, clean_margins: Tensor) -> Tensor:
    """What remains of each margin, as a share of what has been closed. Near 0 is nearly broken."""
    closed = (margins - clean_margins).clamp(min=1e-12)
    return -margins / closed


def nearest_survivors(cascade: Cascade, gaps: Tensor, count: int) -> Tensor:
    """The survivors with the smallest gaps, in order. `gaps` has a row for every example."""
    standing = cascade.survivors()
    order = torch.argsort(gaps[standing].amin(1), stable=True)
    return standing[order[:count]]
