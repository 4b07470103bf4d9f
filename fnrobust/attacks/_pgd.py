"""Gradient ascent with a fixed step: FGSM and PGD."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from .._errors import check_range, unknown
from .._types import Key, Scalar
from ._rows import keys_for, pick
from ._search import Attack, Move, Reading, Score, Search, improves, read
from ._threat import Region, ThreatModel

_STARTS = ("uniform", "gaussian", "none")


def fgsm(
    threat: ThreatModel,
    *,
    step_size: Scalar | None = None,
    noise: float = 1.0,
    project: bool = True,
) -> Attack:
    """One step from a random start: Π(z + step_size·ascend(∇score(z))), z = clip(x + noise·δ).

    δ is random in the ball. See Goodfellow et al. 2015 and Wong et al. 2020.

    Args:
        step_size: By default the radius. Wong et al. take 1.25 times that.
        noise: The start's size, in radii. 0 gives plain FGSM; above 1 it starts outside the ball.
        project: If false, neither the ball nor the box is enforced, at the start or the end.
    """
    check_range("step_size", step_size, at_least=0)
    check_range("noise", noise, at_least=0)
    size = threat.eps if step_size is None else step_size

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        z = x = x.detach()
        if noise:
            z = torch.add(x, threat._noise(key, x), alpha=noise)
            z = z.clamp(0, 1) if project else z
        z = _stride(z, threat.ascend(read(score, z, True).grad), size)
        return threat.project(z, x) if project else z

    return attack


def pgd(
    threat: ThreatModel,
    *,
    steps: int,
    step_size: Scalar | None = None,
    start: str = "uniform",
    eot: int = 1,
) -> Attack:
    """Repeat z ← Π(z + step_size·ascend(∇score(z))), and return the last z (Madry et al. 2018).

    Args:
        step_size: By default 1.5·eps/steps, as in Debenedetti et al. 2023.
        start: "uniform" for `threat.sample`, "gaussian" for x + 0.001·N(0, 1) as in TRADES,
            or "none" for x itself.
        eot: Passes to average each gradient over, for a randomised model.
    """
    check_range("steps", steps, at_least=1)
    check_range("step_size", step_size, at_least=0)
    check_range("eot", eot, at_least=1)
    if start not in _STARTS:
        raise unknown("start", start, _STARTS)
    size = 1.5 * threat.eps / steps if step_size is None else step_size

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        z = x = x.detach()
        region = threat._region(x)
        if start == "uniform":
            z = threat.sample(key, x)
        elif start == "gaussian":
            z = x + 0.001 * random.normal(keys_for(key, x), x.shape[1:]).to(x.dtype)
        for _ in range(steps):
            z = _climb(threat, size, z, read(score, z, True, eot).grad, region)
        return z

    return attack


class _State(NamedTuple):
    region: Region
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def pgd_search(threat: ThreatModel, steps: int, step_size: Scalar) -> Search:
    """PGD from a random start, for evaluation: any iterate that fools the model counts."""

    def start(x: Tensor, key: Key) -> _State:
        z, lowest = threat.sample(key, x), x.new_full(x.shape[:1], -torch.inf)
        return _State(threat._region(x), z, z, lowest, torch.zeros_like(lowest, dtype=torch.bool))

    update = partial(_update, threat, step_size)
    return Search(start, [(Move(update, True),)] * steps + [(Move(update, False),)])


def _update(threat: ThreatModel, size: Scalar, state: _State, reading: Reading) -> _State:
    better, fooled = improves(reading, state.best_loss, state.fooled)
    z = state.point
    return _State(
        state.region,
        z if reading.grad is None else _climb(threat, size, z, reading.grad, state.region),
        pick(better, z, state.best),
        torch.where(better, reading.loss, state.best_loss),
        fooled,
    )


def _climb(threat: ThreatModel, size: Scalar, z: Tensor, grad: Tensor, region: Region) -> Tensor:
    return threat._confine(_stride(z, threat.ascend(grad), size), region)


def _stride(z: Tensor, direction: Tensor, size: Scalar) -> Tensor:
    if isinstance(size, Tensor):
        return torch.addcmul(z, direction, size)
    return torch.add(z, direction, alpha=size)
