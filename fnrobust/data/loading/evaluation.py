"""The images of validation and evaluation: each exactly once, and never augmented."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import check_range
from ...parallel import World
from ...tree.types import Batch
from .._decode import load_exactly
from ..source import Source, dtype_of, reader_of, where
from ..transforms.preprocess import Preprocess, is_ready, preprocessed, size_of
from .prefetch import Job, Prefetcher, like, store, upload
from .workers import staff_for

_KEPT_BYTES = 2**28
_READ_AT_ONCE = 64


def eval_batches(
    source: Source,
    preprocess: Preprocess,
    batch_size: int,
    world: World | None = None,
    *,
    workers: int | None = None,
    positions: bool = False,
) -> Generator[Batch, None, None]:
    """This process's share of a source, in order. Together they see each example exactly once.

    `x` is N×C×H×W on the world's device: uint8, or float32 if the source has floats. `index` is
    the position in `source`. `batch_size` is the total over the processes. Nothing is padded, so
    some may get fewer batches than others, or none. An unreadable image is always an error.

    Args:
        positions: Set each batch's `position` too, which here is its `index`.
    """
    check_range("batch_size", batch_size, at_least=1)
    world = world or World()
    own, share = np.arange(world.rank, len(source), world.size), max(batch_size // world.size, 1)
    parts = [own[first : first + share] for first in range(0, len(own), share)]
    reading = _Reading(source, preprocess)

    def batches() -> Generator[Batch, None, None]:
        with closing(reading.of(parts, share, workers, world.device)) as images:
            for rows, x in zip(parts, images, strict=True):
                y, index = torch.from_numpy(source.labels[rows]).long(), torch.from_numpy(rows)
                batch = Batch(x, upload(y, world.device), upload(index.clone(), world.device))
                yield batch.at(batch.index) if positions else batch

    return batches()


class LazyImages:
    """A source's images after `preprocess`, which are read when they are asked for.

    It stands in for an N×C×H×W tensor on the CPU where the images may not fit in memory. An
    index, a slice or a tensor of positions gives a real tensor. Up to 256 MiB of images are kept
    once they have been read.

    Attributes:
        dtype: uint8, or float32 if the source has floats.
    """

    def __init__(self, source: Source, preprocess: Preprocess) -> None:
        self._reading = _Reading(source, preprocess)
        self.shape = torch.Size((len(source), *self._reading.shape))
        self.dtype, self.ndim = self._reading.dtype, 4
        room = min(_KEPT_BYTES // (self.shape[1:].numel() * self.dtype.itemsize), len(source))
        self._kept = np.empty(
            (room, *self.shape[1:]), torch.empty(0, dtype=self.dtype).numpy().dtype
        )
        self._is_kept = np.zeros(len(source), bool)
        self._all = np.arange(len(source))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Tensor:
        wanted = self._all[rows.numpy(force=True) if isinstance(rows, Tensor) else rows]
        flat = np.ravel(wanted)
        x, is_kept = np.empty((len(flat), *self.shape[1:]), self._kept.dtype), self._is_kept[flat]
        x[is_kept] = self._kept[flat[is_kept]]
        missing = np.flatnonzero(~is_kept)
        places = [missing[i : i + _READ_AT_ONCE] for i in range(0, len(missing), _READ_AT_ONCE)]
        # A fork would cost more than it saves on a few images.
        workers = 0 if self._reading.is_seeded and len(missing) < 16 * _READ_AT_ONCE else None
        parts = [flat[each] for each in places]
        with closing(self._reading.of(parts, _READ_AT_ONCE, workers, torch.device("cpu"))) as read:
            for each, images in zip(places, read, strict=True):
                x[each] = images.numpy()
        new = missing[flat[missing] < len(self._kept)]
        self._kept[flat[new]], self._is_kept[flat[new]] = x[new], True
        return torch.from_numpy(x).view(*np.shape(wanted), *self.shape[1:])


class _Reading:
    """How a source's images are brought to one shape."""

    def __init__(self, source: Source, preprocess: Preprocess) -> None:
        size = size_of(source, preprocess)
        self.shape, self.dtype = (preprocess.channels, *size), dtype_of([source])
        self.is_seeded = reader_of(source).seeded
        self._source, self._preprocess = source, preprocess
        self._ready = is_ready(source, preprocess, size)

    def of(
        self, parts: Iterable[np.ndarray], most: int, workers: int | None, device: torch.device
    ) -> Generator[Tensor, None, None]:
        """The images at each of some arrays of up to `most` rows."""
        staff = staff_for([reader_of(self._source)], workers, heavy=False)
        jobs = (Job((1, len(rows), *self.shape), (rows,), self._ready) for rows in parts)
        largest = (1, min(most, len(self._source)), *self.shape)
        with (
            closing(Prefetcher(self._fill, staff, largest, self.dtype)) as prefetcher,
            closing(prefetcher.filled(jobs, device)) as filled,
        ):
            yield from (x for x, _ in filled)

    def _fill(self, x: np.ndarray, rows: np.ndarray) -> None:
        source = self._source
        if self._ready and source.take is not None:
            x[0] = like(x, source.take(rows))
            return
        for i, row in enumerate(rows.tolist()):
            image = preprocessed(self._preprocess, load_exactly(source, row))
            store(x[:, i], [image], partial(where, source, row))
