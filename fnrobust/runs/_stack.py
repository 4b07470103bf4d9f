"""Taking steps, for one state or for several that share a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import random, tree
from ..training import State
from ..training.stages import Batches
from ._plan import Plan
from ._speed_ups import CheckedStep
from .history import STEPS

Sums = dict[str, float]

_STEP_STREAM = -2


class Stack:
    """States that stand at the same step and differ only in values, with their epoch's metrics.

    Args:
        sums: The metrics of the steps that each state has taken in this epoch.
        steps: The numbers of the steps that are to come.
    """

    def __init__(
        self,
        plan: Plan,
        step: CheckedStep,
        states: Sequence[State],
        sums: Sequence[Sums],
        steps: range,
    ) -> None:
        self._step, self._steps, self._stacked = step, steps, len(states) > 1
        self._state = tree.stack(states) if self._stacked else states[0]
        self._period = plan.parts.preconditioner.period if plan.parts.preconditioner else None
        stream = random.fold(random.key(plan.experiment.seed), _STEP_STREAM)
        stream = random.fold(stream, plan.world.rank)
        self._seeds = random.fold(stream, torch.arange(steps.start, steps.stop))
        self._device = plan.world.device
        self._tally = _Tally(sums, skips=self._state.loss_scale is not None)
        self._settings: dict[str, list[float]] = {}

    def step(self, number: int, batches: list[Batches], settings: list[dict[str, float]]) -> None:
        """Take a step, with a batch and settings for each state."""
        now = {name: [each[name] for each in settings] for name in settings[0]}
        changed = {k: v for k, v in now.items() if self._settings.get(k) != v}
        state = self._state.with_settings(
            **{name: values if self._stacked else values[0] for name, values in changed.items()}
        )
        batch, self._settings = tree.stack(batches) if self._stacked else batches[0], now
        with random.forked(self._seeds[number - self._steps.start], self._device):
            if self._period and number % self._period == 0:
                state = self._step.refresh(state, batch)
            self._state, metrics = self._step(state, batch)
        self._tally.add(metrics)

    def is_finite(self) -> bool:
        """Whether every loss has been finite. This waits for the device."""
        if (scale := self._state.loss_scale) is not None:
            return bool(scale.value >= 1)
        return self._tally.is_finite()

    def sums(self) -> list[Sums]:
        return self._tally.sums()

    def results(self) -> list[tuple[State, Sums] | None]:
        """Each state with its sums, or None where the loss or the weights are not finite."""
        states = tree.unstack(self._state) if self._stacked else [self._state]
        return [
            each if _is_sound(*each) else None for each in zip(states, self.sums(), strict=True)
        ]


def _is_sound(state: State, sums: Sums) -> bool:
    scale = 1.0 if state.loss_scale is None else float(state.loss_scale.value)
    finite = abs(sums["loss"]) < float("inf") and tree.all_finite((state.params, state.buffers))
    return bool(finite and scale >= 1)


class _Tally:
    """An epoch's metrics, summed on the device.

    Args:
        skips: Leave out steps whose metrics are not finite, as float16 skips them.
    """

    def __init__(self, earlier: Sequence[Sums], *, skips: bool) -> None:
        self._earlier, self._skips = earlier, skips
        self._names: list[str] = []
        self._totals: Tensor | None = None

    def add(self, metrics: dict[str, Tensor]) -> None:
        if self._totals is None:
            self._names = [*metrics, STEPS]
            earlier = [[sums.get(name, 0.0) for sums in self._earlier] for name in self._names]
            self._one = torch.ones_like(metrics["loss"])
            self._totals = torch.tensor(earlier, dtype=torch.float64, device=self._one.device)
        values = torch.stack([*metrics.values(), self._one]).view(self._totals.shape)
        self._totals += torch.where(values.isfinite().all(0), values, 0) if self._skips else values

    def is_finite(self) -> bool:
        assert self._totals is not None
        return bool(self._totals[self._names.index("loss")].isfinite().all())

    def sums(self) -> list[Sums]:
        assert self._totals is not None
        return [dict(zip(self._names, column, strict=True)) for column in self._totals.T.tolist()]
