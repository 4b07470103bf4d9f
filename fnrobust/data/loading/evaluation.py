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
from .prefetch import Job, Prefetcher, as_type_of, upload, write_views
from .workers import choose_workers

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
    share = max(batch_size // world.size, 1)
    parts = _in_parts(np.arange(world.rank, len(source), world.size), share)
    reader = _BatchReader(source, preprocess)

    def batches() -> Generator[Batch, None, None]:
        with closing(reader.read(parts, share, workers, world.device)) as images:
            for rows, x in zip(parts, images, strict=True):
                y = upload(torch.from_numpy(source.labels[rows]).long(), world.device)
                index = upload(torch.tensor(rows), world.device)
                batch = Batch(x, y, index)
                yield batch.at(index) if positions else batch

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
        self._reader = _BatchReader(source, preprocess)
        self.shape = torch.Size((len(source), *self._reader.shape))
        self.dtype = self._reader.dtype
        self.ndim = 4
        image_bytes = self.shape[1:].numel() * self.dtype.itemsize
        room = min(_KEPT_BYTES // image_bytes, len(source))
        self._kept = torch.empty(room, *self.shape[1:], dtype=self.dtype, device="cpu").numpy()
        self._is_kept = np.zeros(len(source), bool)
        self._all = np.arange(len(source))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Tensor:
        wanted = self._all[rows.numpy(force=True) if isinstance(rows, Tensor) else rows]
        flat = np.ravel(wanted)
        x = np.empty((len(flat), *self.shape[1:]), self._kept.dtype)
        is_kept = self._is_kept[flat]
        x[is_kept] = self._kept[flat[is_kept]]

        missing = np.flatnonzero(~is_kept)
        places = _in_parts(missing, _READ_AT_ONCE)
        # A fork would cost more than it saves on a few images.
        workers = 0 if self._reader.is_seeded and len(missing) < 16 * _READ_AT_ONCE else None
        parts = [flat[each] for each in places]
        read = self._reader.read(parts, _READ_AT_ONCE, workers, torch.device("cpu"))
        with closing(read):
            for each, images in zip(places, read, strict=True):
                x[each] = images.numpy()

        to_keep = missing[flat[missing] < len(self._kept)]
        self._kept[flat[to_keep]] = x[to_keep]
        self._is_kept[flat[to_keep]] = True
        return torch.from_numpy(x).view(*np.shape(wanted), *self.shape[1:])


class _BatchReader:
    """Reads rows of a source, and brings their images to one shape."""

    def __init__(self, source: Source, preprocess: Preprocess) -> None:
        size = size_of(source, preprocess)
        self.shape = (preprocess.channels, *size)
        self.dtype = dtype_of([source])
        self.is_seeded = reader_of(source).seeded
        self._source, self._preprocess = source, preprocess
        self._ready = is_ready(source, preprocess, size)

    def read(
        self, parts: Iterable[np.ndarray], most: int, workers: int | None, device: torch.device
    ) -> Generator[Tensor, None, None]:
        """The images at each of some arrays of up to `most` rows."""
        chosen = choose_workers([reader_of(self._source)], workers, heavy=False)
        jobs = (Job((1, len(rows), *self.shape), (rows,), self._ready) for rows in parts)
        largest = (1, min(most, len(self._source)), *self.shape)
        with (
            closing(Prefetcher(self._fill, chosen, largest, self.dtype)) as prefetcher,
            closing(prefetcher.filled(jobs, device)) as filled,
        ):
            yield from (x for x, _ in filled)

    def _fill(self, x: np.ndarray, rows: np.ndarray) -> None:
        source = self._source
        if self._ready and source.take is not None:
            x[0] = as_type_of(x, source.take(rows))
            return
        for i, row in enumerate(rows.tolist()):
            image = preprocessed(self._preprocess, load_exactly(source, row))
            write_views(x[:, i], [image], partial(where, source, row))


def _in_parts(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]
