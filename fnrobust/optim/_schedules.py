"""Schedules for the attack's radius and the weight noise, and rates scaled by batch size."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..errors import check_range, choose

Schedule = Callable[[int], float]
"""A setting as a function of the step, counted from 0 over the whole run. It runs on the host."""

_RAMPS: dict[str, Callable[[float], float]] = {
    "constant": lambda u: 1.0,
    "linear": lambda u: u,
    "sine": lambda u: (1 - math.cos(math.pi * u)) / 2,
}

_ADAPTIVE = ("adam", "lamb", "adabelief", "muon")
"""Parts of the names of optimisers whose rate grows with the root of the batch size."""


def radius_schedule(
    eps: float,
    shape: str = "linear",
    *,
    steps_per_epoch: int,
    ramp_epochs: float = 10,
    zero_epochs: float = 0,
) -> Schedule:
    """The attack's radius, raised once an epoch (Debenedetti et al. 2023).

    It is 0 for `zero_epochs` epochs and `eps` from epoch `ramp_epochs` on. With u the fraction
    of the way between them, "linear" gives eps·u and "sine" eps·(1 − cos πu)/2; "constant" is
    `eps` throughout. Unlike the original, the ramp also reaches `eps` without a jump when
    `zero_epochs` is above 0.
    """
    ramp = choose("radius schedule", shape, _RAMPS)
    check_range("eps", eps, at_least=0)
    check_range("ramp_epochs", ramp_epochs, at_least=0)
    check_range("zero_epochs", zero_epochs, at_least=0, at_most=ramp_epochs)

    def schedule(step: int) -> float:
        epoch = step // steps_per_epoch
        if epoch >= ramp_epochs:
            return eps
        if epoch <= zero_epochs:
            return eps * ramp(0.0)
        return eps * ramp((epoch - zero_epochs) / (ramp_epochs - zero_epochs))

    return schedule


def noise_schedule(start: float, end: float, *, steps: int, delay: int = 0) -> Schedule:
    """The size of a weight perturbation: start + (end − start)·(1 − cos(π·step/steps))/2.

    This is Li et al.'s (2024) rising σ. It is 0 for the first `delay` steps, as when Wu et al.
    (2020) begin AWP late.
    """
    check_range("The first noise level", start, at_least=0)
    check_range("The last noise level", end, at_least=0)
    check_range("delay", delay, at_least=0)

    def schedule(step: int) -> float:
        if step < delay:
            return 0.0
        progress = step / steps if step < steps else 1.0
        return start + (end - start) * _RAMPS["sine"](progress)

    return schedule


def scale_rate(
    rate: float,
    batch_size: int,
    *,
    base_batch_size: int = 256,
    optimiser: str = "sgd",
    power: float | None = None,
) -> float:
    """rate·(batch_size/base_batch_size)^power, for the batch of all processes together.

    By default the power is the optimiser's own, as in timm: ½ for Adam and its relatives, and
    otherwise 1.
    """
    check_range("batch_size", batch_size, at_least=1)
    check_range("base_batch_size", base_batch_size, at_least=1)
    check_range("power", power, at_least=0)
    if power is None:
        is_adaptive = any(part in optimiser.lower() for part in _ADAPTIVE)
        power = 0.5 if is_adaptive else 1.0
    return rate * math.pow(batch_size / base_batch_size, power)
