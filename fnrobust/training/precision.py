"""Mixed precision, and the loss scale that float16 needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_internals.tracing import is_vmapped
from ..tree import Scalar
from ..tree.types import Weights

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
"""The type to which each precision lowers convolutions and matrix products."""

_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class LossScale(NamedTuple):
    """The factor on the loss, and the number of steps since it last changed."""

    value: Tensor
    good_steps: Tensor


def initial_scale(device: torch.device) -> LossScale:
    return LossScale(torch.tensor(_INITIAL_SCALE, device=device), torch.tensor(0, device=device))


def next_scale(scale: LossScale, finite: Tensor) -> LossScale:
    """Halve after an overflow, and double after 2,000 steps without one."""
    grow = scale.good_steps + 1 >= _GROWTH_INTERVAL
    value = torch.where(finite, torch.where(grow, scale.value * 2, scale.value), scale.value / 2)
    return LossScale(value, torch.where(finite & ~grow, scale.good_steps + 1, 0))


def autocast(dtype: torch.dtype | None, x: Tensor) -> AbstractContextManager[object]:
    if dtype is None:
        return nullcontext()
    if is_vmapped(x):
        raise TypeError("Autocast does not work under vmap. Use float32 for stacked models.")
    # The cache keys on a tensor's identity, which says nothing when weights are arguments.
    return torch.autocast(x.device.type, dtype, cache_enabled=False)


def widen(logits: Tensor) -> Tensor:
    """At least float32, in which every loss is computed."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def lowered(params: Weights, dtype: torch.dtype | None) -> Weights:
    """Cast kernels and matrices once, where autocast would at each of an attack's passes."""
    if dtype is None:
        return params
    return {
        name: p.to(dtype) if p.ndim in (2, 4) and name.endswith("weight") else p
        for name, p in params.items()
    }


def scale_gradient(x: Tensor, factor: Scalar) -> Tensor:
    """x itself, but the gradient that flows back through it is multiplied by `factor`."""
    return x.detach() + (x - x.detach()) * factor
