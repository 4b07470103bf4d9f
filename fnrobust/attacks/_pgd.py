"""Gradient ascent with a fixed step: FGSM and PGD."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from ..errors import check_range, unknown
from ..rows import broadcast_setting
from ..searches import (
    Attack,
    Move,
    Reading,
    Score,
    Search,
    lowest_loss,
    none_fooled,
    read,
    record,
)
from ..threats import Region, ThreatModel
from ..torch_internals.tracing import replaceable
from ..tree import Scalar
from ..tree.types import Key
from .budget import Budget
from .builtin import BuiltinAttack

_STARTS = ("uniform", "gaussian", "none")


def fgsm(
    threat: ThreatModel,
    *,
    step_size: Scalar | None = None,
    noise: float = 1.0,
    project: bool = True,
    clip_start: bool = True,
) -> Attack:
    """One step from a random start: Π(z + step_size·ascend(∇score(z))), z = clip(x + noise·δ).

    δ is the threat model's `noise_like`: under Linf it is uniform in the ball, and under L2 and
    L1 it lies on the ball's surface. See Goodfellow et al. 2015 and Wong et al. 2020.

    Args:
        step_size: By default the radius. Wong et al. take 1.25 times that.
        noise: The start's size, in radii. 0 gives plain FGSM; above 1 it starts outside the ball.
        project: If false, neither the ball nor the box is enforced, at the start or the end.
        clip_start: If false, the gradient is taken at x + noise·δ even outside the box. Wong et
            al. do that on MNIST, where most pixels lie on the box and a clipped start lets
            training collapse.
    """
    check_range("step_size", step_size, at_least=0)
    check_range("noise", noise, at_least=0)

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        z = x = x.detach()
        if noise:
            z = torch.add(x, threat.noise_like(key, x), alpha=noise)
            if project and clip_start:
                z = threat.clamp_to_box(z)
        size = threat.radius_for(x) if step_size is None else step_size
        grad = read(score, z, gradient=True, summed=True).grad
        z = _stride(z, threat.ascend(grad), size)
        return threat.project(z, x) if project else z

    options = {"step_size": step_size, "noise": noise, "project": project, "clip_start": clip_start}
    change = None if noise else {"noise": 1.0}
    return BuiltinAttack(attack, fgsm, threat, options, random_start=change, keeps_to_box=project)


def n_fgsm(threat: ThreatModel, *, spread: float = 2.0, step: float = 1.0) -> Attack:
    """N-FGSM: clip(z + step·eps·ascend(∇score(z))), z = clip(x + spread·δ) (de Jorge et al. 2022).

    δ is as in `fgsm`. The result keeps to the box, but is not projected on the ball, and lies up to
    `spread` + `step` radii away. So this is for training, and measures nothing.
    """
    check_range("spread", spread, above=0)
    check_range("step", step, at_least=0)

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        z = threat.clamp_to_box(torch.add(x.detach(), threat.noise_like(key, x), alpha=spread))
        direction = threat.ascend(read(score, z, gradient=True, summed=True).grad)
        return threat.clamp_to_box(z + step * threat.radius_for(x) * direction)

    return BuiltinAttack(attack, n_fgsm, threat, {"spread": spread, "step": step})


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

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        z = x = x.detach()
        region = threat.region_of(x)
        size = 1.5 * threat.radius_for(x) / steps if step_size is None else step_size
        if start == "uniform":
            z = threat.sample(key, x)
        elif start == "gaussian":
            z = x + 0.001 * random.normal(key, x.shape[1:]).to(x.dtype)
        for _ in range(steps):
            grad = read(score, z, gradient=True, passes=eot, summed=True).grad
            z = _climb(threat, size, z, grad, region)
        return z

    options = {"steps": steps, "step_size": step_size, "start": start, "eot": eot}
    change = {"start": "uniform"} if start == "none" else None
    return BuiltinAttack(attack, pgd, threat, options, random_start=change)


@replaceable
class _State(NamedTuple):
    region: Region
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def pgd_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    """Steps of a quarter of the radius from a random start. Any iterate that fools counts."""

    def start(x: Tensor, key: Key) -> _State:
        z = threat.sample(key, x)
        return _State(threat.region_of(x), z, z, lowest_loss(x), none_fooled(x))

    steps = [Move(partial(_update, threat))] * budget.steps
    return Search(start, [*steps, Move(record, gradient=0)], keeps_best=True)


def _update(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    z = state.point
    point = _climb(threat, threat.radius_for(z) / 4, z, reading.grad, state.region)
    return record(state, reading)._replace(point=point)


def _climb(threat: ThreatModel, size: Scalar, z: Tensor, grad: Tensor, region: Region) -> Tensor:
    return threat.project_onto(_stride(z, threat.ascend(grad), size), region)


def _stride(z: Tensor, direction: Tensor, size: Scalar) -> Tensor:
    if isinstance(size, Tensor):
        return torch.addcmul(z, direction, broadcast_setting(size, z, "step_size"))  # type: ignore[arg-type]
    return torch.add(z, direction, alpha=size)
