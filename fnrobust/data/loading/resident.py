"""Small arrays that stay on the training device, so that a batch is one indexing operation."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..source import Source, dtype_of

_CPU_BYTES = 2**26
_GPU_SHARE = 1 / 16
_COPIED_AT_ONCE = 2**24

_copies: WeakKeyDictionary[Source, dict[torch.device, Tensor]] = WeakKeyDictionary()
"""Loaders of one source, as in a sweep, share its copy on each device."""


def fits_on(device: torch.device, sources: Sequence[Source], image_values: int) -> bool:
    """Whether these arrays have one type, and take only a small part of the device's memory."""
    dtype = dtype_of(sources)
    if any(dtype_of([source]) != dtype for source in sources):
        return False
    room: float = _CPU_BYTES
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory * _GPU_SHARE
    return sum(map(len, sources)) * image_values * dtype.itemsize <= room


def resident_images(source: Source, device: torch.device) -> Tensor:
    """All the images of an array, N×C×H×W, on the device."""
    copies = _copies.setdefault(source, {})
    if device not in copies:
        copies[device] = _copy_to(device, source)
    return copies[device]


def gather(images: Sequence[Tensor], positions: Tensor) -> Tensor:
    """The images at some positions of one array, or of two that follow one another."""
    if len(images) == 1:
        return images[0].index_select(0, positions)
    first, second = images
    from_first = first.index_select(0, positions.clamp(max=len(first) - 1))
    from_second = second.index_select(0, (positions - len(first)).clamp(min=0))
    return torch.where(positions[:, None, None, None] < len(first), from_first, from_second)


def _copy_to(device: torch.device, source: Source) -> Tensor:
    assert source.take is not None
    height, width, channels = source.take(np.zeros(1, np.int64)).shape[1:]
    shape = (len(source), channels, height, width)
    images = torch.empty(shape, dtype=dtype_of([source]), device=device)
    at_a_time = max(_COPIED_AT_ONCE // images[0].numel(), 1)
    for first in range(0, len(source), at_a_time):
        last = min(first + at_a_time, len(source))
        part = torch.from_numpy(source.take(np.arange(first, last)))
        images[first:last] = part.to(device).permute(0, 3, 1, 2)
    return images
