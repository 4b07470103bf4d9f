"""The images and labels in whatever a Dataset or an iterable of batches gives."""

import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...errors import OTHER_TASKS, InputError
from ...words import counted
from .._decode import grey_or_rgb
from .._reader import Pixels
from ..labels import as_array, is_one_hot
from ..options import ReadOptions, read_flag
from .arrays import arrangement, converted, scale_for
from .columns import image_column, label_column, with_names

Example = tuple[Pixels, int | float | str]

_IMAGES = ("image", "images", "img", "pixelvalues", "x", "input", "inputs")
_LABELS = ("label", "labels", "y", "target", "targets", "finelabel", "cls")

_generators_in_use = threading.RLock()


def pair_in(item: Any, name: str, options: ReadOptions) -> tuple[Any, Any]:
    """The first two parts of a tuple or list, or the image and label of a dictionary."""
    if isinstance(item, Mapping):
        keys = list(item)
        names = tuple(map(str, keys))
        x = image_column(name, names, with_names(names, _IMAGES), options)
        y = label_column(name, names, _LABELS, options)
        if x is None or y is None:
            raise InputError(
                f"{name} must give the keys 'image' and 'label', but gives: {', '.join(names)}. "
                f"Name others as in {read_flag('image' if x is None else 'label', 'KEY')}."
            )
        return item[keys[x]], item[keys[y]]
    if not isinstance(item, (tuple, list)) or len(item) < 2:
        raise InputError(f"{name} must give images with labels, but gives {_kind(item)}.")
    return item[0], item[1]


def one_example(item: Any, name: str, options: ReadOptions) -> Example:
    image, label = pair_in(item, name, options)
    return _pixels(image, name, options), _label(label, name)


def examples_in(item: Any, name: str, options: ReadOptions) -> list[Example]:
    """The examples of a batch. An item that is a single example counts as a batch of one."""
    x, y = pair_in(item, name, options)
    if isinstance(x, (tuple, list)):
        images = [_pixels(image, name, options) for image in x]
    elif isinstance(x, (torch.Tensor, np.ndarray)) and _is_batch(x, as_array(y)):
        images = list(_values(x, as_array(x), name, options))
    else:
        return [one_example(item, name, options)]
    labels = as_array(y)
    if labels.ndim == 0 or len(labels) != len(images):
        raise InputError(
            f"A batch of {name} has {counted(len(images), 'image')} but "
            f"{counted(labels.size, 'label')}."
        )
    plain = labels.tolist() if labels.ndim == 1 else [_label(label, name) for label in labels]
    return list(zip(images, plain, strict=True))


class Generators:
    """A private state for the global generators of Python, NumPy and torch's CPU.

    Transforms and samplers draw from those. Within `in_use()` they draw from this state instead,
    and everyone else's draws are left as they were.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**64
        self._state: Any = None

    @contextmanager
    def in_use(self, *, again: bool = True) -> Iterator[None]:
        """With `again`, the next use goes on from where this one ends."""
        with _generators_in_use:
            outside = _get_state()
            if self._state is None:
                random.seed(self._seed + 2**64)  # Apart from the loader's Random(seed).
                high, low = divmod(self._seed, 2**32)
                np.random.seed(high ^ low)
                torch.default_generator.manual_seed(self._seed)
            else:
                _set_state(self._state)
            try:
                yield
            finally:
                self._state = _get_state() if again else None
                _set_state(outside)


def _get_state() -> Any:
    return random.getstate(), np.random.get_state(), torch.default_generator.get_state()


def _set_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.default_generator.set_state(state[2])


def _is_batch(x: Any, y: np.ndarray) -> bool:
    """Three axes are a batch of grey images only if there is a class number for each."""
    if x.ndim != 3:
        return x.ndim > 3
    could_be_one_hot = y.dtype.kind == "f" and y.shape == (3,)  # Of one image with 3 channels.
    return y.ndim > 0 and len(y) == len(x) and not could_be_one_hot


def _pixels(image: Any, name: str, options: ReadOptions) -> Pixels:
    if isinstance(image, Image.Image):
        return grey_or_rgb(image, options)
    if not isinstance(image, (torch.Tensor, np.ndarray)) or image.ndim not in (2, 3):
        raise InputError(
            f"The images of {name} must be Pillow images, or tensors or arrays with two or three "
            f"axes, but one is {_kind(image)}."
        )
    return _values(image, as_array(image)[None], name, options)[0]


def _values(given: Any, values: np.ndarray, name: str, options: ReadOptions) -> np.ndarray:
    """N×H×W×C. It is a copy, since some loaders write each batch over the one before."""
    arrange = arrangement(name, values.shape, channels_first=isinstance(given, torch.Tensor))
    scale = scale_for(values.dtype, options.given.get("pixel_max"))
    return converted(name, arrange(values), scale).copy(order="K")


def _label(given: Any, name: str) -> int | float | str:
    label = as_array(given)
    if label.size == 1 and label.dtype.kind != "O":
        return label.item()
    if label.ndim == 1 and is_one_hot(label):
        return int(label.argmax())
    raise InputError(
        f"Each label of {name} must be a class number, a name or a one-hot row, but one is "
        f"{_kind(given)}. For soft labels, let Augment do the mixing. {OTHER_TASKS}"
    )


def _kind(value: Any) -> str:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    length = f" of {len(value)}" if isinstance(value, Sequence) else ""
    return f"a {type(value).__name__}{shape or length}"
