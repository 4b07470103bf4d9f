"""The sections [schedule] and [ema]: the learning rate and the moving average over time."""

from typing import Literal

from ... import optim
from ...errors import check_range
from ...optim.rates import READ_BY
from .base import Section, Settings, Timing, section
from .conditions import is_set, one_of, where

AVERAGED = where("ema.decay", lambda decay: decay is not None, "is set")

_WARMS_UP = is_set("schedule.warmup")


@section
class Schedule(optim.RateSchedule, Section):
    """The learning rate over time. Times are fractions of the run, so they follow its length."""

    warmup: float = 0.2
    """The fraction of the run spent warming up."""

    acts_when = {
        **{option: [one_of("schedule.shape", *shapes)] for option, shapes in READ_BY.items()},
        "warmup_shape": [_WARMS_UP],
        "warmup_rate": [_WARMS_UP],
        "warmup_factor": [_WARMS_UP],
        "overlap_warmup": [_WARMS_UP],
        "noise_std": [is_set("schedule.noise")],
        "noise_limit": [is_set("schedule.noise")],
    }

    def settings(self, peak: float, timing: Timing) -> Settings:
        return {"lr": self.build(peak, timing.epochs, timing.steps_per_epoch, timing.seed)}


@section
class Ema(Section):
    """The moving average of the weights."""

    decay: float | None = 0.995
    """With none, no average is kept."""
    kind: Literal["constant", "ramp", "scaled"] = "ramp"
    """ramp holds the decay below (1 + t)/(10 + t). scaled is TrojanZoo's, by batch and epochs."""
    every: int = 1
    """Steps between updates."""
    warmup: float = 0.0
    """The fraction of the run for which the average is a copy."""

    acts_when = {"kind": [AVERAGED], "every": [AVERAGED], "warmup": [AVERAGED]}

    def stackable(self) -> tuple[str, ...]:
        return ("decay",)

    def settings(self, timing: Timing) -> Settings:
        if self.decay is None:
            return {}
        check_range("ema.warmup, a fraction of the run,", self.warmup, at_least=0, at_most=1)
        decay = optim.ema_schedule(
            self.decay,
            self.kind,
            epochs=timing.epochs,
            steps_per_epoch=timing.steps_per_epoch,
            batch_size=timing.batch_size,
            every=self.every,
            warmup_steps=round(self.warmup * timing.steps),
        )
        return {"ema_decay": decay}
