"""The model, as an objective calls it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..models.logits import tensor_of
from ..models.stateless.functional import Apply
from ..models.stateless.keyed import Tap
from ..models.stateless.sync_norm import SyncedNorm, WrittenOutNorm
from ..parallel import World
from ..tree.types import Key, Weights
from .precision import autocast, widen

Outputs = tuple[Tensor, Tensor | None]
"""The logits, and the features if they were asked for."""

Call = Callable[[Tensor, bool, str | bool], Outputs]
"""`call(x, train, features)`, where `features` is a layer's name, True for the last, or False."""


class Caller:
    """The `Forward` that a step gives to an objective."""

    def __init__(self, call: Call, train: bool, teacher: Call | None) -> None:
        self._call, self._train, self._teacher = call, train, teacher

    def __call__(self, x: Tensor, *, train: bool | None = None) -> Tensor:
        return self._call(x, self._train if train is None else train, False)[0]

    def features(self, x: Tensor, layer: str | None = None, *, train: bool | None = None) -> Any:
        return self._call(x, self._train if train is None else train, layer or True)

    @property
    def teacher(self) -> Caller:
        if self._teacher is None:
            raise InputError("There is no teacher. Name one in a training.StatefulObjective.")
        return Caller(self._teacher, False, None)


@dataclass(frozen=True)
class Passes:
    """Passes through one model, with the step's treatment of batch norm.

    Attributes:
        synced: The processes over which batch norm takes its statistics, if there are several.
        written_out: Compute batch norm from plain arithmetic.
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
        features: str | bool = False,
        tap: Tap | None = None,
    ) -> tuple[Outputs, Weights]:
        norm: Any = WrittenOutNorm() if self.written_out else nullcontext()
        if train and self.synced is not None:
            norm = SyncedNorm(self.synced)
        extra: dict[str, Any] = {} if features is False else {"features": features}
        with autocast(dtype, x), norm:
            found, buffers = self.apply(params, buffers, x, train=train, key=key, tap=tap, **extra)
        if features is False:
            return (widen(tensor_of(found, x)), None), buffers
        return (widen(tensor_of(found[0], x)), widen(found[1])), buffers
