"""The steps that decide one image."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..bounds import Graph, Network, crown, forward, margin_rows, margins, region_of, relu_inputs
from ..threats import ThreatModel
from ._branch import branch
from ._collapse import Collapsed, GaveUpError
from ._deadline import Deadline
from ._dual import whole
from ._verdict import Verdict

_CROWN_SECONDS = 2.0
_ATTACK_STEPS = 12


@torch.no_grad()
def prove(
    graph: Graph, image: Tensor, label: int, threat: ThreatModel, *, seconds: float
) -> Verdict:
    """Decide whether the model gives `label` to all that `threat` allows in place of `image`.

    It tries CROWN, then tuned bounds, and then branching. It gives up early if the bound is far
    too low, or if the network has too many unstable units.

    Args:
        graph: What `bounds.trace` gives.
        image: C×H×W.
        seconds: The time to take, by the clock. CROWN may take 2 seconds even if this is less.
    """
    deadline = Deadline.after(seconds)
    crown_is_late = Deadline.after(max(seconds, _CROWN_SECONDS)).has_passed
    x, y = image[None], torch.tensor([label], device=image.device)
    network, region = graph.bind(dtype=torch.float64), region_of(threat, x.double())
    bounds = crown(network, region, rounding=True, out_of_time=crown_is_late)
    least = margins(bounds, y, out_of_time=crown_is_late)[0]
    if not least.isfinite().all():
        return Verdict()
    if (least > 0).all():
        return Verdict("crown")
    if bounds.steps and not relu_inputs(bounds):
        return Verdict()  # Only ReLUs have anything to tune or to split.

    hardest_first = least.argsort()[: int((least <= 0).sum())]
    rows = margin_rows(y, network[-1].shape[0], torch.float64)[0, hardest_first]
    attack = partial(_attack, graph.bind(), x, label, threat)
    verdicts = []
    try:
        collapsed = Collapsed(bounds, deadline)
        for some in rows.split(collapsed.problem.batch_size):
            roots = whole(collapsed.problem, *collapsed.below(some, -1))
            verdicts.append(branch(collapsed.problem, roots, attack, deadline))
            if not verdicts[-1].proved:
                return verdicts[-1]
    except GaveUpError:
        return Verdict()
    return Verdict("branching") if Verdict("branching") in verdicts else Verdict("slopes")


def _attack(
    network: Network, x: Tensor, label: int, threat: ThreatModel, starts: Tensor
) -> Tensor | None:
    """An adversarial image that projected gradient ascent finds from any of `starts`, or None."""
    z, x = starts.to(x.dtype), x.expand_as(starts)
    for step in range(_ATTACK_STEPS):
        z = threat.project(z, x).requires_grad_()
        with torch.enable_grad():
            logits = forward(network, z)
            others = torch.cat([logits[:, :label], logits[:, label + 1 :]], 1)
            lead = others.amax(1) - logits[:, label]
            if lead.max() > 1e-5 * logits.abs().max():  # The model itself may round otherwise.
                return z[lead.argmax()].detach()
            (grad,) = torch.autograd.grad(lead.sum(), z)
        z = z.detach() + threat.ascend(grad) * threat.radius_for(x) * (1 - step / _ATTACK_STEPS) / 2
    return None
