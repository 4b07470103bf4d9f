"""Arrays of images: bytes or floats, with their channels first or last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import InputError
from ...words import counted
from .._reader import OfRows, Reader
from ..labels import as_array
from ..limit import evenly_spaced
from ..options import Ambiguous, Read, ReadOptions, read_flag, read_options
from ..source import Source, labelled

_SLACK = 1e-5
"""Rounding may leave a float this far outside [0, 1]. It is moved to the bound."""

_SAMPLED_VALUES = 2**26


class Scale(NamedTuple):
    """The stored value of white, and whether the images become floats and not bytes."""

    white: float
    floats: bool


def arrays(
    images: Any,
    labels: Any,
    classes: Sequence[str] | None = None,
    *,
    name: str = "the array",
    read: Read = None,
) -> Source:
    """A source over arrays or CPU tensors, which are not copied. A `numpy.memmap` works too.

    Args:
        images: N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels: whole numbers from 0 to 255, or
            floats in [0, 1]. Floats stay as they are, in float32.
        labels: For each image a class number counted from 0, a class name or a one-hot row.
        classes: The name of each class.
        read: As for `open_data`, such as `{"pixel_max": 255}` for floats from 0 to 255.
    """
    try:
        values = as_array(images)
    except ValueError as error:
        raise InputError(f"The images of {name} must be of one size: {error}") from error
    channels_first = isinstance(images, torch.Tensor) and images.is_floating_point()
    options = read_options(read)
    return array_source(
        name,
        values.shape,
        values.__getitem__,
        labels,
        classes,
        options,
        channels_first=channels_first,
    )


def array_source(
    name: str,
    shape: tuple[int, ...],
    raw: OfRows,
    labels: Any,
    classes: Sequence[str] | None,
    options: ReadOptions,
    *,
    channels_first: bool = False,
    stamps: OfRows | None = None,
) -> Source:
    """A source over an array of this shape, some of whose rows `raw` reads as they are stored.

    Args:
        channels_first: Take the channels to come first where the shape allows both.
    """
    if 0 in shape:
        raise InputError(f"{name} is empty: its images have the shape {shape}.")
    arrange = arrangement(name, shape, channels_first=channels_first)
    sample = raw(np.zeros(1, np.int64))
    if sample.dtype != np.uint8 or sample.max() <= 1:
        sample = raw(evenly_spaced(shape[0], max(_SAMPLED_VALUES // sample.size, 1)))
    scale = _scale_of(name, sample, options)
    converted(name, sample, scale)  # Values that are out of range are refused now.

    def take(rows: np.ndarray) -> np.ndarray:
        return converted(name, arrange(raw(rows)), scale)

    read = Reader(lambda row, _: take(np.array([row]))[0], stamps=stamps, floats=scale.floats)
    source = labelled(name, labels, classes, options, read=read, take=take)
    if len(source) != shape[0]:
        raise InputError(
            f"{name} has {counted(shape[0], 'image')} but {counted(len(source), 'label')}."
        )
    return source


def arrangement(name: str, shape: tuple[int, ...], *, channels_first: bool) -> OfRows:
    """What turns some rows of an array of this shape into N×H×W×C."""
    if len(shape) == 3:
        return lambda values: values[..., None]
    if len(shape) == 4 and shape[1] in (1, 3) and (channels_first or shape[3] not in (1, 3)):
        return lambda values: values.transpose(0, 2, 3, 1)
    if len(shape) == 4 and shape[3] in (1, 3):
        return lambda values: values
    raise InputError(
        f"The images of {name} must be N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels, but have "
        f"the shape {shape}."
    )


def scale_for(dtype: np.dtype, white: float | None) -> Scale:
    """The scale that a type has, unless the value of white is given."""
    if dtype.kind == "b":
        return Scale(255, floats=False)
    if white is None or (dtype == np.uint8 and white > 255):
        white = 1 if dtype.kind == "f" else 255
    return Scale(white, floats=dtype.kind == "f" or white != 255)


def converted(name: str, values: np.ndarray, scale: Scale) -> np.ndarray:
    """The values as float32 in [0, 1], or else as uint8. Those outside the scale are refused."""
    if values.size == 0 or (values.dtype == np.uint8 and not scale.floats):
        return values
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    if values.dtype.kind not in "iuf":
        raise InputError(f"The images of {name} must be numbers, but are {values.dtype}.")
    low, high = float(values.min()), float(values.max())
    if scale.floats and low / scale.white >= -_SLACK and high / scale.white <= 1 + _SLACK:
        values = values.astype(np.float32, copy=False)
        values = values if scale.white == 1 else values / np.float32(scale.white)
        return values if low >= 0 and high <= scale.white else values.clip(0, 1)
    if not scale.floats and low >= 0 and high <= 255 and _are_whole(values):
        return values.astype(np.uint8)
    raise InputError(
        f"The images of {name} must be floats in [0, 1] or whole numbers from 0 to 255, but are "
        f"{values.dtype} from {low:.4g} to {high:.5g}. {_remedy(low, high, scale)}"
    )


def _remedy(low: float, high: float, scale: Scale) -> str:
    if not np.isfinite([low, high]).all():
        return "Some are not finite."
    if low < 0:
        return "They seem to be normalised. Leave that to the model, which gets them in [0, 1]."
    if scale.white not in (1, 255):
        return f"That is past the pixel_max of {scale.white}."
    if high > 255:
        return _advice_to_divide(2 ** int(high).bit_length() - 1)
    return (
        f"{_advice_to_divide(255)} The "
        "model then gets them in [0, 1]. If it takes 0 to 255, also let it multiply, with "
        "lambda x: model(255 * x) or --normalization 0/0.00392157, or else evaluate the tensors "
        "as they are, with norm=attacks.linf(8, box=(0, 255))."
    )


def _advice_to_divide(white: int) -> str:
    option = read_flag("pixel_max", white)
    return f"Divide them by the value of white, or give that, as in {option}."


def _scale_of(name: str, sample: np.ndarray, options: ReadOptions) -> Scale:
    """The scale of a whole array. Floats that equal 8-bit values are kept as bytes."""
    if sample.dtype.kind not in "iuf":
        return scale_for(sample.dtype, None)
    white = options.given.get("pixel_max")
    are_floats = sample.dtype.kind == "f"
    high = sample.max()
    is_unit = are_floats and high <= 1 + _SLACK
    if white is not None and white > 1 and is_unit and not _are_whole(sample):
        raise InputError(f"The images of {name} are in [0, 1] already. Leave out pixel_max.")
    is_binary = not are_floats and high == 1 and _has_contrast(sample)
    has_usual_range = is_unit or not (are_floats or is_binary or high > 255)
    if white is None and not has_usual_range:
        white = 255 if options.guess else options.inherited.get("pixel_max")
    if white is None and is_binary and sample.min() == 0:
        raise Ambiguous(
            f"The images of {name} are all either 0 or 1. If 1 is white, give "
            f"{read_flag('pixel_max', 1)}. If 255 is, and they are nearly black, give "
            "pixel_max=255."
        )
    if white == 255 and are_floats and _are_whole(sample):
        return Scale(255, floats=False)
    return scale_for(sample.dtype, white)


def _has_contrast(images: np.ndarray) -> bool:
    """Whether any image is more than one flat value."""
    return bool(np.ptp(images.reshape(len(images), -1), axis=1).any())


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
