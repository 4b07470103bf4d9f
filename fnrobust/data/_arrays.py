"""Arrays of images: bytes or floats, with their channels first or last."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._support.errors import InputError
from ._labels import as_array
from ._reader import OfRows, Reader
from ._source import Source, labelled, noted, spread

_SLACK = 1e-5
"""Rounding may leave a float this far outside [0, 1]. It is moved to the bound."""

_SAMPLED_VALUES = 2**26


def arrays(
    images: Any, labels: Any, classes: Sequence[str] | None = None, *, name: str = "the array"
) -> Source:
    """A source over arrays or CPU tensors, which are not copied. A `numpy.memmap` works too.

    Args:
        images: N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels: whole numbers from 0 to 255, or
            floats in [0, 1]. Floats stay as they are, in float32.
        labels: For each image a class number counted from 0, a class name or a one-hot row.
        classes: The name of each class.
    """
    try:
        values = as_array(images)
    except ValueError as error:
        raise InputError(f"The images of {name} must be of one size: {error}") from error
    first = isinstance(images, torch.Tensor) and images.is_floating_point()
    return array_source(name, values.shape, values.__getitem__, labels, classes, first=first)


def array_source(
    name: str,
    shape: tuple[int, ...],
    raw: OfRows,
    labels: Any,
    classes: Sequence[str] | None,
    *,
    first: bool = False,
    stamps: OfRows | None = None,
) -> Source:
    """A source over an array of this shape, some of whose rows `raw` reads as they are stored.

    Args:
        first: Take the channels to come first where the shape allows both.
    """
    if 0 in shape:
        raise InputError(f"{name} is empty: its images have the shape {shape}.")
    arrange = arrangement(name, shape, first=first)
    sample = raw(np.zeros(1, np.int64))
    if sample.dtype != np.uint8:
        sample = raw(spread(shape[0], max(_SAMPLED_VALUES // sample.size, 1)))
    floats = sample.dtype.kind == "f" and not _are_bytes(sample)
    converted(name, sample, floats=floats)

    def take(rows: np.ndarray) -> np.ndarray:
        return converted(name, arrange(raw(rows)), floats=floats)

    read = Reader(lambda row, _: take(np.array([row]))[0], stamps=stamps, floats=floats)
    source = labelled(name, labels, classes, read=read, take=take)
    if len(source) != shape[0]:
        raise InputError(f"{name} has {shape[0]} images but {len(source)} labels.")
    if sample.dtype.kind in "iu" and sample.itemsize > 1 and sample.max() == 1:
        dark = f"The images of {name} are whole numbers up to 1 of 255, so they are nearly black."
        return noted(source, f"{dark} If 1 is white, store them as floats.")
    return source


def arrangement(name: str, shape: tuple[int, ...], *, first: bool) -> OfRows:
    """What turns some rows of an array of this shape into N×H×W×C."""
    if len(shape) == 3:
        return lambda values: values[..., None]
    if len(shape) == 4 and shape[1] in (1, 3) and (first or shape[3] not in (1, 3)):
        return lambda values: values.transpose(0, 2, 3, 1)
    if len(shape) == 4 and shape[3] in (1, 3):
        return lambda values: values
    raise InputError(
        f"The images of {name} must be N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels, but have "
        f"the shape {shape}."
    )


def converted(name: str, values: np.ndarray, *, floats: bool) -> np.ndarray:
    """The values as float32 in [0, 1], or else as uint8. Others are refused."""
    if values.dtype == np.uint8 or values.size == 0:
        return values
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    if values.dtype.kind not in "iuf":
        raise InputError(f"The images of {name} must be numbers, but are {values.dtype}.")
    low, high = float(values.min()), float(values.max())
    if floats and low >= -_SLACK and high <= 1 + _SLACK:
        values = values.astype(np.float32, copy=False)
        return values if low >= 0 and high <= 1 else values.clip(0, 1)
    if not floats and low >= 0 and high <= 255 and np.array_equal(values, np.rint(values)):
        return values.astype(np.uint8)
    advice = "Divide them by their largest possible value."
    if low < 0:
        advice = "They seem to be normalised. Leave that to the model, which gets them in [0, 1]."
    raise InputError(
        f"The images of {name} must be floats in [0, 1] or whole numbers from 0 to 255, but are "
        f"{values.dtype} from {low:.3g} to {high:.3g}. "
        + (advice if np.isfinite([low, high]).all() else "Some are not finite.")
    )


def _are_bytes(values: np.ndarray) -> bool:
    """Whether floats can only be 8-bit values that were never divided by 255."""
    return bool(values.min() >= 0 and values.max() > 1 and np.array_equal(values, np.rint(values)))
