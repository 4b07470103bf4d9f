"""Mixed precision: running a model's convolutions and matrix products in a narrower type."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor

from ..torch_internals.tracing import is_vmapped
from ..tree.types import Weights

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
"""The type to which each precision lowers convolutions and matrix products."""

AttackPrecision = Literal["same", "bfloat16", "int8"]
"""That of an attack's passes, where "same" is the precision of everything else."""


def autocast(dtype: torch.dtype | None, x: Tensor) -> AbstractContextManager[object]:
    """Autocast to `dtype` on the device of `x`. With None, nothing changes."""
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
