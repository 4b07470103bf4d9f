"""Taking a stretch of steps, for one state or for several that are stacked, and summing metrics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random, tree
from ...training import State
from ...tree.types import Batches
from .._setup import Setup
from ..history import STEPS
from .checked_step import CheckedStep

Sums = dict[str, float]
"""Each metric summed over the steps of an epoch so far, and under `STEPS` their number."""

_STEP_STREAM = -2


class Stepped(NamedTuple):
    """Where the steps have brought one run."""

    state: State
    sums: Sums

    def is_finite(self) -> bool:
        weights = self.state.params, self.state.buffers
        finite = math.isfinite(self.sums["loss"]) and bool(tree.all_finite(weights))
        return finite and not _scale_has_collapsed(self.state)


class Stepper:
    """Takes `steps` from states that stand at the same step, and differ only in their values.

    Args:
        sums: Those of each state's unfinished epoch.
    """

    def __init__(
        self,
        setup: Setup,
        step: CheckedStep,
        states: Sequence[State],
        sums: Sequence[Sums],
        steps: range,
    ) -> None:
        self._step = step
        self._stacked = len(states) > 1
        self._state = tree.stack(states) if self._stacked else states[0]
        self._preconditioner = setup.method.preconditioner
        self._device = setup.world.device
        self._metrics = MetricSums(sums, skip_overflows=self._state.loss_scale is not None)
        self._settings: dict[str, list[float]] = {}
        # Each step seeds torch's generators from one of these, for code that takes no key.
        stream = random.fold(random.key(setup.experiment.seed), _STEP_STREAM)
        stream = random.fold(stream, setup.world.rank)
        self._keys = random.fold(stream, torch.arange(steps.start, steps.stop))
        self._first_step = steps.start

    def step(self, number: int, batches: list[Batches], settings: list[dict[str, float]]) -> None:
        """Take a step, with a batch and settings for each state."""
        state = self._with_settings(settings)
        batch = tree.stack(batches) if self._stacked else batches[0]
        with random.forked(self._keys[number - self._first_step], self._device):
            if self._preconditioner and number % self._preconditioner.period == 0:
                state = self._step.refresh(state, batch)
            self._state, metrics = self._step(state, batch)
        self._metrics.add(metrics)

    def is_finite(self) -> bool:
        """Whether every loss has been finite. This waits for the device."""
        return self._metrics.loss_is_finite() and not _scale_has_collapsed(self._state)

    def results(self) -> list[Stepped]:
        states = tree.unstack(self._state) if self._stacked else [self._state]
        return [Stepped(*each) for each in zip(states, self._metrics.sums(), strict=True)]

    def _with_settings(self, settings: list[dict[str, float]]) -> State:
        """The state with these settings. Only those that have changed are copied to the device."""
        changed: dict[str, float | list[float]] = {}
        for name in settings[0]:
            values = [each[name] for each in settings]
            if values != self._settings.get(name):
                self._settings[name] = values
                changed[name] = values if self._stacked else values[0]
        return self._state.with_settings(**changed)


def _scale_has_collapsed(state: State) -> bool:
    """Float16 skips each step that overflows, and lowers its loss scale. Below 1, all do."""
    return state.loss_scale is not None and not bool(state.loss_scale.value >= 1)


class MetricSums:
    """The metrics of an epoch, summed on the device, with a column for each state.

    Args:
        earlier: Each state's sums to begin from.
        skip_overflows: Leave out steps whose metrics are not finite, as float16 skips them.
    """

    def __init__(self, earlier: Sequence[Sums], *, skip_overflows: bool) -> None:
        self._earlier = earlier
        self._skip_overflows = skip_overflows
        self._names: list[str] = []
        self._totals = self._one = torch.empty(0)

    def add(self, metrics: dict[str, Tensor]) -> None:
        if not self._names:
            self._names = [*metrics, STEPS]
            self._one = torch.ones_like(metrics["loss"])
            earlier = [[sums.get(name, 0.0) for sums in self._earlier] for name in self._names]
            self._totals = torch.tensor(earlier, dtype=torch.float64, device=self._one.device)
        values = torch.stack([*metrics.values(), self._one]).view(self._totals.shape)
        if self._skip_overflows:
            values = torch.where(values.isfinite().all(0), values, 0)
        self._totals += values

    def loss_is_finite(self) -> bool:
        return bool(self._totals[self._names.index("loss")].isfinite().all())

    def sums(self) -> list[Sums]:
        all_sums = []
        for earlier, column in zip(self._earlier, self._totals.T.tolist(), strict=True):
            sums = dict(zip(self._names, column, strict=True))
            if earlier:  # A metric that the epoch's first steps did not have has no true mean.
                sums = {name: total for name, total in sums.items() if name in earlier}
            all_sums.append(sums)
        return all_sums
