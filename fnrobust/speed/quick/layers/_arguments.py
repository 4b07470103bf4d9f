"""Checks on the arguments of a call of torch."""

from typing import Any

import torch
from torch import Tensor


def as_pair(value: Any) -> Any:
    """A stride, padding or the like as two integers, or None if it is anything else."""
    given = value if isinstance(value, (tuple, list)) else (value,)
    if len(given) in (1, 2) and type(given[0]) is int and type(given[-1]) is int:
        return given[0], given[-1]
    return None


def same_type_and_device(first: Tensor, *others: Tensor | None) -> bool:
    dtype, device = first.dtype, first.device
    return all(t.dtype == dtype and t.device == device for t in others if t is not None)


def is_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32
