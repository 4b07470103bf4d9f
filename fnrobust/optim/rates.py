"""Learning-rate schedules. One description covers those of all the recipes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, Protocol, get_args

from .. import random
from ..errors import InputError, check_range, unknown

Shape = Literal[
    "constant", "cosine", "linear", "polynomial", "tanh", "step", "multistep", "exponential",
    "plateau",
]  # fmt: skip
Advance = Literal["step", "epoch", "half-epoch", "interpolated"]
WarmupShape = Literal["linear", "constant"]

_CYCLIC = ("cosine", "linear", "polynomial", "tanh")
READ_BY = {
    "cycles": _CYCLIC,
    "cycle_growth": _CYCLIC,
    "cycle_decay": _CYCLIC,
    "time_power": _CYCLIC,
    "power": ("polynomial",),
    "factor": ("step", "multistep", "exponential", "plateau"),
    "period": ("step",),
    "milestones": ("multistep",),
    "patience": ("plateau",),
}
"""The shapes that read each option. An option that is not listed acts on all."""


class Rate(Protocol):
    """The learning rate at a step, counted from 0 over the whole run.

    Only "plateau" reads `scores`: one for each finished epoch, higher being better (so negate
    a loss), and None where there was no validation.
    """

    def __call__(self, step: int, scores: Sequence[float | None] = ()) -> float: ...


@dataclass(frozen=True, kw_only=True)
class RateSchedule:
    """A warm-up, a decay and a cool-down.

    Times are fractions of the run, so that they follow its length. Each is rounded to the
    nearest moment at which the rate advances.
    """

    shape: Shape = "cosine"
    """How the rate falls from its peak."""
    advance: Advance = "step"
    """How often it changes. "interpolated" joins the values at whole epochs by straight lines."""
    floor: float = 0.0
    """The rate to which the decay leads, and below which it never goes."""
    warmup: float = 0.0
    """The fraction of the run spent warming up."""
    warmup_shape: WarmupShape = "linear"
    """Whether the warm-up rises to the peak, or stays at its first rate."""
    warmup_rate: float = 0.0
    """The first rate of the warm-up is `warmup_rate` + `warmup_factor`·peak."""
    warmup_factor: float = 0.0
    """See `warmup_rate`."""
    overlap_warmup: bool = False
    """Start the decay's clock with the run, as timm does, and not after the warm-up."""
    cooldown: float = 0.0
    """The fraction of the run, at its end, spent at the floor."""
    factor: float = 0.1
    """What a drop multiplies the rate by. "exponential" falls by this much in each epoch."""
    period: float = 0.3
    """The fraction of the run between the drops of "step"."""
    milestones: tuple[float, ...] = (0.5, 0.75)
    """The fractions of the run at which "multistep" drops."""
    patience: int = 10
    """The shape "plateau" drops after more epochs than this with no relative gain of 10⁻⁴."""
    power: float = 1.0
    """The shape "polynomial" is (1 − u)^power, u being the fraction of the cycle gone by."""
    time_power: float = 1.0
    """Replaces u by u^time_power (timm's k-decay)."""
    cycles: int = 1
    """The number of cycles that share the decay's time."""
    cycle_growth: float = 1.0
    """The length of each cycle over that of the one before."""
    cycle_decay: float = 0.5
    """The peak of each cycle over that of the one before."""
    noise: tuple[float, ...] = ()
    """Two fractions of the run, between which each epoch's rate is multiplied by 1 + n."""
    noise_std: float = 1.0
    """The standard deviation of the Gaussian n."""
    noise_limit: float = 0.67
    """The Gaussian is cut off at ±noise_limit."""

    def __post_init__(self) -> None:
        for name, kind in (("shape", Shape), ("advance", Advance), ("warmup_shape", WarmupShape)):
            if getattr(self, name) not in get_args(kind):
                raise unknown(f"schedule.{name}", getattr(self, name), get_args(kind))
        for name in ("floor", "warmup_rate", "warmup_factor", "patience"):
            check_range(f"schedule.{name}", getattr(self, name), at_least=0)
        for name in ("power", "time_power", "cycle_growth", "cycle_decay", "noise_std"):
            check_range(f"schedule.{name}", getattr(self, name), above=0)
        for name in ("factor", "noise_limit"):
            check_range(f"schedule.{name}", getattr(self, name), above=0, at_most=1)
        check_range("schedule.cycles", self.cycles, at_least=1, at_most=1000)
        check_range("schedule.period, a fraction of the run,", self.period, above=0, at_most=1)
        for name in ("warmup", "cooldown", "milestones", "noise"):
            value = getattr(self, name)
            for each in value if isinstance(value, Sequence) else [value]:
                check_range(f"schedule.{name}, a fraction of the run,", each, at_least=0, at_most=1)
        check_range("schedule.warmup + schedule.cooldown", self.warmup + self.cooldown, at_most=1)
        if self.noise and (len(self.noise) != 2 or self.noise[0] >= self.noise[1]):
            raise InputError(
                f"schedule.noise must be a start and a later end, such as [0.4, 0.9], but is "
                f"{list(self.noise)}."
            )
        self._refuse_unread_options()

    def _refuse_unread_options(self) -> None:
        for field in fields(self):
            shapes = READ_BY.get(field.name, get_args(Shape))
            if self.shape not in shapes and getattr(self, field.name) != field.default:
                default = list(field.default) if isinstance(field.default, tuple) else field.default
                raise InputError(
                    f"schedule.{field.name} has no effect on the shape {self.shape!r}. Set it "
                    f"back to {default}, or choose from: {', '.join(shapes)}."
                )

    def build(self, peak: float, epochs: int, steps_per_epoch: int, seed: int = 0) -> Rate:
        """The schedule of one run. The seed selects the noise."""
        check_range("The learning rate", peak, at_least=0)
        if self.floor > peak:
            raise InputError(
                f"schedule.floor ({self.floor:g}) is above the learning rate ({peak:g}). Lower it."
            )
        return _RunRate(self, peak, epochs, steps_per_epoch, seed)


class _RunRate:
    """A schedule for a run of known length.

    Its clock counts ticks, which are the moments at which the rate advances.
    """

    def __init__(
        self, schedule: RateSchedule, peak: float, epochs: int, steps_per_epoch: int, seed: int
    ) -> None:
        self.schedule = schedule
        self.peak = peak
        self.steps_per_epoch = steps_per_epoch
        self.ticks_per_epoch = {"step": steps_per_epoch, "half-epoch": 2}.get(schedule.advance, 1)
        self.total_ticks = epochs * self.ticks_per_epoch
        self.warmup_end = _ticks(schedule.warmup, self.total_ticks)
        self.decay_start = 0 if schedule.overlap_warmup else self.warmup_end
        self.decay_end = self.total_ticks - _ticks(schedule.cooldown, self.total_ticks)
        self.noise_factors: dict[int, float] = {}
        if schedule.noise:
            first, last = (_ticks(fraction, epochs) for fraction in schedule.noise)
            self.noise_factors = {e: self._noise_factor(seed, e) for e in range(first, last)}

    def __call__(self, step: int, scores: Sequence[float | None] = ()) -> float:
        tick, remainder = divmod(step * self.ticks_per_epoch, self.steps_per_epoch)
        rate = self._at(tick, scores)
        if self.schedule.advance == "interpolated":
            rate += (self._at(tick + 1, scores) - rate) * remainder / self.steps_per_epoch
        return rate * self.noise_factors.get(step // self.steps_per_epoch, 1.0)

    def _at(self, tick: int, scores: Sequence[float | None]) -> float:
        schedule = self.schedule
        if tick >= self.warmup_end:
            return self._decayed(tick, scores)
        first = schedule.warmup_rate + schedule.warmup_factor * self.peak
        if schedule.warmup_shape == "constant":
            return first
        last = self._decayed(self.warmup_end, scores) if schedule.shape == "tanh" else self.peak
        return first + (last - first) * tick / self.warmup_end

    def _decayed(self, tick: int, scores: Sequence[float | None]) -> float:
        schedule = self.schedule
        if tick >= self.decay_end:
            return schedule.floor
        if schedule.shape in _CYCLIC:
            return self._cyclic((tick - self.decay_start) / (self.decay_end - self.decay_start))
        return max(self.peak * math.pow(schedule.factor, self._drops(tick, scores)), schedule.floor)

    def _drops(self, tick: int, scores: Sequence[float | None]) -> float:
        """How many times the rate has been multiplied by the schedule's factor."""
        schedule, elapsed = self.schedule, tick - self.decay_start
        if schedule.shape == "step":
            return elapsed // max(_ticks(schedule.period, self.total_ticks), 1)
        if schedule.shape == "multistep":
            milestones = [max(_ticks(when, self.total_ticks), 1) for when in schedule.milestones]
            return sum(tick >= milestone for milestone in milestones)
        if schedule.shape == "exponential":
            return elapsed / self.ticks_per_epoch
        if schedule.shape == "plateau":
            first, last = self.warmup_end // self.ticks_per_epoch, tick // self.ticks_per_epoch
            return _plateaus(scores[first:last], schedule.patience)
        return 0

    def _cyclic(self, progress: float) -> float:
        """The rate once this fraction of all the cycles has gone by."""
        schedule = self.schedule
        # Relative to the longest, so that no length overflows.
        longest = schedule.cycles - 1 if schedule.cycle_growth > 1 else 0
        lengths = [schedule.cycle_growth ** (c - longest) for c in range(schedule.cycles)]
        position, cycle = progress * sum(lengths), 0
        while cycle < schedule.cycles - 1 and position >= lengths[cycle] * (1 - 1e-9):
            position -= lengths[cycle]
            cycle += 1
        u = math.pow(min(max(position / lengths[cycle], 0.0), 1.0), schedule.time_power)
        if schedule.shape == "cosine":
            height = (1 + math.cos(math.pi * u)) / 2
        elif schedule.shape == "tanh":
            height = (1 - math.tanh(10 * u - 7)) / 2
        else:
            height = math.pow(1 - u, schedule.power)
        cycle_peak = self.peak * schedule.cycle_decay**cycle
        return schedule.floor + max(cycle_peak - schedule.floor, 0.0) * height

    def _noise_factor(self, seed: int, epoch: int) -> float:
        """1 + n. Inverting the distribution function equals redrawing until n is in bounds."""
        width = self.schedule.noise_std * math.sqrt(2)
        mass = math.erf(self.schedule.noise_limit / width)
        draw = random.uniform(random.fold(random.key(seed), -1 - epoch), (), -mass, mass)
        return 1 + width * float(draw.double().erfinv())


def _ticks(fraction: float, total: int) -> int:
    return math.floor(fraction * total + 0.5)


def _plateaus(scores: Sequence[float | None], patience: int) -> int:
    """How often the scores have stalled."""
    drops, stalled, best = 0, 0, None
    for score in scores:
        stalled += 1
        if score is None:
            continue
        if best is None or score > best + 1e-4 * abs(best):
            stalled, best = 0, score
        elif stalled > patience:
            stalled, drops = 0, drops + 1
    return drops
