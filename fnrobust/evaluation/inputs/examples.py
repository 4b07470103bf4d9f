"""The model and the examples under evaluation."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attacks import ThreatModel, linf
from ...attacks.call import SLACK, outside_box
from ...errors import InputError
from .threats import for_examples

_SLICE = 2**24  # Values to read at once, so that no step copies all of a large data set.


class Examples:
    """Images and labels. The images stay where and as they are, and are read a batch at a time.

    Args:
        x: A tensor, an array, or anything with a `shape` that gives the images of a slice or of
            an array of rising row numbers.
        threat: Its box must hold the images. By default that is [0, 1].
    """

    def __init__(self, x: Any, y: Any, threat: ThreatModel | None = None) -> None:
        if isinstance(x, Tensor) or not hasattr(x, "shape"):
            x = torch.as_tensor(x).detach()
        self.x, self.shape = x, tuple(x.shape)
        if len(self.shape) < 2 or 0 in self.shape:
            raise InputError(f"x must be a batch of images, but its shape is {self.shape}.")
        self.n, self.pixels = self.shape[0], math.prod(self.shape[1:])
        self.device = x.device if isinstance(x, Tensor) else torch.device("cpu")
        dtype = _tensor(x[:1]).dtype
        if not (dtype.is_floating_point or dtype == torch.uint8):
            raise InputError(f"x must be uint8, or floats in [0, 1], but is {dtype}.")
        self.y, self.threat = _labels(y, self.n), threat or linf(0.0)
        self.low, self.high, self.excess = math.inf, -math.inf, 0.0
        self.hash = digest(f"{dtype}{self.shape}", self._surveyed())
        if not self.excess <= SLACK:
            raise outside_box(self.threat, self.low, self.high)
        if self.excess and not any(isinstance(end, Tensor) for end in self.threat.box):
            low, high = map(float, self.threat.box)
            self.low, self.high = max(self.low, low), min(self.high, high)

    def _surveyed(self) -> Iterator[Tensor]:
        """The images in parts, and then the labels, noting the extremes on the way."""
        step = max(_SLICE // self.pixels, 1)
        for start in range(0, self.n, step):
            part = _tensor(self.x[start : start + step])
            x = _unit(part)
            excess = (self._clamped(x, torch.arange(start, start + len(x))) - x).abs_().max()
            low, high, excess = torch.stack([*x.aminmax(), excess]).tolist()
            self.low, self.high = (
                np.minimum(self.low, low).item(),
                np.maximum(self.high, high).item(),
            )
            self.excess = np.maximum(self.excess, excess).item()
            yield part
        yield self.y

    def images(self, rows: Tensor, device: torch.device) -> Tensor:
        if isinstance(self.x, Tensor):
            found = self.x[rows.to(self.x.device)]
        else:
            distinct, places = rows.unique(return_inverse=True)
            found = _tensor(self.x[distinct.numpy()])[places]
        x = _unit(found.to(device))
        return (self._clamped(x, rows) if self.excess else x).contiguous()

    def _clamped(self, x: Tensor, rows: Tensor) -> Tensor:
        return for_examples(self.threat, rows, self.shape).clamp_to_box(x)


def _tensor(part: Any) -> Tensor:
    return part.detach() if isinstance(part, Tensor) else torch.from_numpy(np.array(part))


def _unit(x: Tensor) -> Tensor:
    # CUDA divides by a Python number through its reciprocal, which rounds differently.
    return x / torch.full((), 255.0, device=x.device) if x.dtype == torch.uint8 else x.float()


def _labels(given: Any, n: int) -> Tensor:
    """Class numbers, from N or N×1 whole numbers or from one-hot rows."""
    y = given = torch.as_tensor(given).detach().cpu()
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        y = y.int().argmax(1)
    if y.shape != (n,) or (y.is_floating_point() and (y != y.round()).any()):
        raise InputError(
            f"y must hold a class number for each image, {n} in all, but is {given.dtype} of "
            f"shape {(*given.shape,)}."
        )
    return y.to(torch.int64, copy=True)


def digest(header: str, tensors: Iterable[Tensor]) -> str:
    found = hashlib.sha256(header.encode())
    for tensor in tensors:
        found.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()
