"""Arithmetic on each row of a batch. A row is one example, whatever its shape."""

import torch
from torch import Tensor

from . import random
from .errors import InputError
from .tree import Scalar
from .tree.types import Key

TINY = 1e-12
"""Added to a divisor that may be zero."""


def row_axes(x: Tensor) -> tuple[int, ...]:
    """All axes but the batch's."""
    return tuple(range(1, x.ndim))


def per_row(values: Tensor, x: Tensor) -> Tensor:
    """One value for each row (N), shaped to broadcast against `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 1))


def row_sum(x: Tensor) -> Tensor:
    """Each row's sum, shaped to broadcast against `x`."""
    return x.sum(row_axes(x), keepdim=True)


def row_max(x: Tensor) -> Tensor:
    """Each row's maximum, shaped to broadcast against `x`."""
    return x.amax(row_axes(x), keepdim=True)


def where_rows(chosen: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The rows of `a` where `chosen` (N) holds, and those of `b` elsewhere."""
    return torch.where(per_row(chosen, a), a, b)


def channel_sum(x: Tensor) -> Tensor:
    """The sum at each position of images (N×1×H×W). Other inputs have no channels to sum."""
    return x.sum(1, keepdim=True) if x.ndim >= 4 else x


def finite_part(x: Tensor) -> Tensor:
    """`x` with zero in place of NaN and of infinities."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def row_keys(key: Key, x: Tensor) -> Key:
    """A key for each row, from one key or from as many as there are rows."""
    return random.split(key, x.shape[0]) if key.ndim == 0 else key


def broadcast_setting(value: Scalar, x: Tensor, name: str) -> Scalar:
    """A setting such as a radius, shaped to broadcast against `x`.

    A tensor with one axis has a value for each row, unless it fits only the features of N×D inputs.
    """
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    fits_features = x.ndim == 2 and value.shape[0] == x.shape[1]
    fits_rows = value.shape[0] == x.shape[0]
    if value.ndim == 1 and (fits_rows or not fits_features):
        shaped = per_row(value, x)
    else:
        missing_axes = max(x.ndim - value.ndim, 0)
        shaped = value[(None,) * missing_axes]
    if shaped.ndim != x.ndim or any(
        length not in (1, full) for length, full in zip(shaped.shape, x.shape, strict=True)
    ):
        raise InputError(
            f"{name} has the shape {tuple(value.shape)}, which does not fit images of shape "
            f"{tuple(x.shape)}. Give one number, one for each image, or a shape that broadcasts, "
            "such as C×1×1 for the channels."
        )
    return shaped.to(x.device, x.dtype)


def as_floats(x: Tensor) -> Tensor:
    """Images in uint8 as float32 in [0, 1]. Any others are returned as they are."""
    if x.dtype != torch.uint8:
        return x
    # CUDA divides by a Python number through its reciprocal, which rounds differently.
    return x / torch.full((), 255.0, dtype=torch.float32, device=x.device)
