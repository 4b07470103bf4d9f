"""The model and the teacher, as an objective calls them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...errors import InputError
from ...models import Model
from ...models.logits import tensor_of
from ...models.stateless.functional import Apply, ModuleApply
from ...models.stateless.sync_norm import RecordedNorm, SyncedNorm, WrittenOutNorm
from ...parallel import World
from ...speed.precision import autocast, widen
from ...tree.types import Key, Tap, Weights
from ..loss_scale import scale_gradient

Features = str | bool
"""The layer whose input a pass also returns: its name, True for the last one, or False for none."""

Outputs = tuple[Tensor, Tensor | None]
"""The logits, and the features if they were asked for."""


@dataclass(frozen=True)
class ModelPass:
    """A model's `apply`, with the step's precision and its treatment of batch norm.

    Attributes:
        synced: The processes over which batch norm takes its statistics, if there are several.
        written_out: Compute batch norm from plain arithmetic, which compiles under vmap.
    """

    apply: Apply
    synced: World | None = None
    written_out: bool = False

    def __call__(
        self,
        params: Weights,
        buffers: Weights,
        x: Tensor,
        key: Key | None,
        train: bool,
        dtype: torch.dtype | None,
        features: Features = False,
        tap: Tap | None = None,
    ) -> tuple[Outputs, Weights]:
        """The outputs, in at least float32, and the new buffers."""
        norm: Any = WrittenOutNorm() if self.written_out else nullcontext()
        if train and self.synced is not None:
            norm = SyncedNorm(self.synced)
        extra: dict[str, Any] = {} if features is False else {"features": features}
        with autocast(dtype, x), norm:
            output, buffers = self.apply(params, buffers, x, train=train, key=key, tap=tap, **extra)
        if features is False:
            return (widen(tensor_of(output, x)), None), buffers
        logits, layer_input = output
        return (widen(tensor_of(logits, x)), widen(layer_input)), buffers

    def with_statistics(
        self, params: Weights, buffers: Weights, x: Tensor, key: Key, dtype: torch.dtype | None
    ) -> tuple[Tensor, Weights, Weights]:
        """The logits of a training pass, the statistics of its batch norm, and the new buffers."""
        norm = RecordedNorm(1 if self.synced is None else self.synced.size)
        with autocast(dtype, x), norm:
            output, buffers = self.apply(params, buffers, x, train=True, key=key)
        statistics = norm.statistics(buffers)
        if statistics and isinstance(self.apply, ModuleApply) and self.apply.recomputes:
            raise InputError(
                "The objective needs the gradient of batch norm's statistics, which activation "
                "checkpointing does not keep. Turn that off, and use execution.accumulate."
            )
        return widen(tensor_of(output, x)), statistics, buffers


class StepForward:
    """The `Forward` that a step gives to an objective.

    Args:
        run: `run(x, train, features)`, which makes one pass.
        train: The mode of a pass that names none.
        with_statistics: `Forward.with_statistics`, where the running statistics may change.
    """

    def __init__(
        self,
        run: Callable[[Tensor, bool, Features], Outputs],
        model: Model,
        *,
        train: bool,
        teacher: StepForward | None = None,
        with_statistics: Callable[[Tensor], tuple[Tensor, Weights]] | None = None,
    ) -> None:
        self.model = model
        self._run = run
        self._train = train
        self._teacher = teacher
        self._with_statistics = with_statistics

    def __call__(self, x: Tensor, *, train: bool | None = None) -> Tensor:
        logits, _ = self._run(x, self._train if train is None else train, False)
        return logits

    def features(self, x: Tensor, layer: str | None = None, *, train: bool | None = None) -> Any:
        return self._run(x, self._train if train is None else train, layer or True)

    def with_statistics(self, x: Tensor) -> tuple[Tensor, Weights]:
        if self._with_statistics is None:
            raise InputError("`with_statistics` is for the model itself, in the objective's loss.")
        return self._with_statistics(x)

    @property
    def teacher(self) -> StepForward:
        if self._teacher is None:
            raise InputError("There is no teacher. Name one in the training.Objective.")
        return self._teacher


def teacher_forward(
    teacher: ModelPass | None,
    weights: tuple[Weights, Weights] | None,
    dtype: torch.dtype | None,
    scale: Tensor | None = None,
) -> StepForward | None:
    """`forward.teacher`, which always runs in inference mode. None if the state has no teacher."""
    if weights is None:
        return None
    assert teacher is not None
    params, buffers = weights

    def run(x: Tensor, train: bool, features: Features) -> Outputs:
        def unscaled(images: Tensor) -> Outputs:
            return teacher(params, buffers, images, None, False, dtype, features)[0]

        return with_scaled_gradient(unscaled, x, scale)

    return StepForward(run, Model(params, buffers, teacher.apply), train=False)


def with_scaled_gradient(
    run: Callable[[Tensor], Outputs], x: Tensor, scale: Tensor | None
) -> Outputs:
    """`run(x)`. The gradient of `x` is larger by `scale` while it passes back through the model.

    In float16 it would otherwise underflow to zero, and the attack would not move.
    """
    if scale is None:
        return run(x)
    outputs = run(scale_gradient(x, 1 / scale))
    return tree.map(lambda output: scale_gradient(output, scale), outputs)
