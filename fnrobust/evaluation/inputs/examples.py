"""The images and labels to evaluate on, which are read a batch at a time."""

import copy
import hashlib
import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...goals import Goal
from ...rows import as_floats
from ...threats import SLACK, ThreatModel, is_8_bit, outside_box
from .threats import for_examples

_VALUES_AT_ONCE = 2**24  # So that no step copies all of a large data set.


class LabelledImages(Protocol):
    """What the engine needs to go through a data set. `Examples` is one."""

    @property
    def y(self) -> Tensor:
        """The labels, on the CPU."""

    def batches(
        self, rows: Tensor, size: int, device: torch.device
    ) -> Generator[Tensor, None, None]:
        """The float32 images of these rows, `size` at a time."""


class Examples:
    """Images with their labels. The images stay where and as they are.

    Args:
        x: Floats, or uint8 for 0 to 1. It is a tensor, an array, or anything with a `shape` that
            gives the images of a slice or of an array of rising row numbers.
        y: A label for each image.

    Attributes:
        n: The number of images.
        shape: That of `x`.
        y: The labels, on the CPU.
        low: The lowest value of any pixel.
        high: The highest.
    """

    def __init__(self, x: Any, y: Any) -> None:
        if isinstance(x, Tensor) or not hasattr(x, "shape"):
            x = torch.as_tensor(x).detach()
        self.x = x
        self.shape = tuple(x.shape)
        if len(self.shape) < 2 or 0 in self.shape:
            raise InputError(f"x must be a batch of images, but its shape is {self.shape}.")
        self.n = self.shape[0]
        self.device = x.device if isinstance(x, Tensor) else torch.device("cpu")
        dtype = _as_tensor(x[:1]).dtype
        if not (dtype.is_floating_point or dtype == torch.uint8):
            raise InputError(f"x must be uint8, or floats in [0, 1], but is {dtype}.")
        self.y = torch.as_tensor(y).detach().cpu()
        if self.y.shape[:1] != (self.n,):
            raise InputError(
                f"y must hold a label such as a class number for each image, {self.n} in all, but "
                f"its shape is {tuple(self.y.shape)}."
            )
        self._clamp_to: ThreatModel | None = None
        self._images_hash = hashlib.sha256(f"{dtype}{self.shape}".encode())
        extremes: list[Tensor] = []
        for _, part in self._parts():
            self._images_hash.update(_bytes_of(part))
            extremes += as_float32(part).aminmax()
        self.low, self.high = map(float, torch.stack(extremes).aminmax())

    @property
    def hash(self) -> str:
        """SHA-256 of the images and the labels."""
        return self.hash_with(self.y)

    def hash_with(self, y: Tensor) -> str:
        """SHA-256 of the images and of these labels."""
        whole = self._images_hash.copy()
        whole.update(_bytes_of(y))
        return whole.hexdigest()

    @property
    def are_pictures(self) -> bool:
        """Whether they are grey or colour images in [0, 1], as an image file holds."""
        has_channels = len(self.shape) == 4 and self.shape[1] in (1, 3)
        return has_channels and self.low >= -SLACK and self.high <= 1 + SLACK

    def are_8_bit(self) -> bool:
        """Whether every pixel is a multiple of 1/255. For floats, this reads all the images."""
        if _as_tensor(self.x[:1]).dtype == torch.uint8:
            return True
        return all(is_8_bit(as_float32(part)) for _, part in self._parts())

    def images(self, rows: Tensor, device: torch.device) -> Tensor:
        """The images of these rows, in float32."""
        if isinstance(self.x, Tensor):
            stored = self.x[rows.to(self.x.device)]
        else:
            distinct, places = rows.unique(return_inverse=True)
            stored = _as_tensor(self.x[distinct.numpy()])[places]
        x = as_float32(stored.to(device))
        if self._clamp_to is not None:
            x = for_examples(self._clamp_to, rows, self.shape).clamp_to_box(x)
        return x.contiguous()

    def first(self, count: int, device: torch.device) -> Tensor:
        """The first `count` images, or all if there are fewer."""
        return self.images(torch.arange(min(self.n, count)), device)

    def batches(
        self, rows: Tensor, size: int, device: torch.device
    ) -> Generator[Tensor, None, None]:
        """The images of these rows, `size` at a time."""
        for part in rows.split(size):
            yield self.images(part, device)

    def under(self, threat: ThreatModel, goal: Goal) -> "Examples":
        """These examples for an attack: inside its box, and with labels as its goal takes them.

        Images that are outside the box by no more than rounding are clamped, and others refused.
        """
        attacked = copy.copy(self)
        attacked.y = goal.labels(self.y, self.n)
        if any(isinstance(end, Tensor) for end in threat.box):
            excess = self._distance_outside(threat)
        else:
            low, high = map(float, threat.box)
            excess = max(low - self.low, self.high - high)
            attacked.low, attacked.high = max(self.low, low), min(self.high, high)
        if excess > SLACK or math.isnan(self.low):
            raise outside_box(threat, self.low, self.high)
        if excess > 0:
            attacked._clamp_to = threat
        return attacked

    def take(self, rows: Tensor) -> "Examples":
        """Some of these examples, at least one. The images are not copied."""
        return Examples(_Taken(self, rows), self.y[rows])

    def _distance_outside(self, threat: ThreatModel) -> float:
        """How far the furthest pixel lies outside a box whose ends are tensors."""
        distances = []
        for rows, part in self._parts():
            x = as_float32(part)
            clamped = for_examples(threat, rows, self.shape).clamp_to_box(x)
            distances.append(float((clamped - x).abs().max()))
        return max(distances)

    def _parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """All the images as they are stored, some at a time, each part after its row numbers."""
        step = max(_VALUES_AT_ONCE // math.prod(self.shape[1:]), 1)
        for start in range(0, self.n, step):
            part = _as_tensor(self.x[start : start + step])
            yield torch.arange(start, start + len(part)), part


class _Taken:
    """The images of some rows, which are read on demand."""

    def __init__(self, examples: Examples, rows: Tensor) -> None:
        self._examples, self._rows = examples, rows
        self.shape = (len(rows), *examples.shape[1:])

    def __getitem__(self, index: Any) -> Tensor:
        return self._examples.images(self._rows[index], torch.device("cpu"))


def as_float32(x: Tensor) -> Tensor:
    """Images as the attacks see them."""
    return as_floats(x).float()


def digest(header: str, tensors: Iterable[Tensor]) -> str:
    """SHA-256 of a text and of the bytes of some tensors."""
    whole = hashlib.sha256(header.encode())
    for tensor in tensors:
        whole.update(_bytes_of(tensor))
    return whole.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    # A single entry counts as contiguous with any stride, but `view` needs a last stride of 1.
    column = tensor.detach().cpu().contiguous().flatten().unsqueeze(1)
    return column.view(torch.uint8).flatten().numpy().data


def _as_tensor(part: Any) -> Tensor:
    return part.detach() if isinstance(part, Tensor) else torch.from_numpy(np.array(part))
