"""Deciding one image: a proof that no allowed change fools the model, or a change that does.

After CROWN, most ReLUs are known to be always on or always off, so they are linear. `prove` then

1. collapses the network to a `Problem` over the pixels and the unstable units (`_collapse`),
2. bounds its margins, with parameters that are tuned by gradient ascent (`_layers`, `_dual`), and
3. splits ReLUs into on and off until every case is closed (`_branch`).

Tuning is in float32 and proves nothing. Only `_dual.bound` and `_linear_program.solve` close a
case, both in float64 and with slack for the model's own rounding.
"""

from ._deadline import Deadline
from ._prove import prove
from ._verdict import Verdict

__all__ = ["Deadline", "Verdict", "prove"]
