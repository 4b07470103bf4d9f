"""Batches for training and for evaluation."""

import logging
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import random
from .._errors import InputError, check_range
from .._types import Batch
from ..parallel import World
from . import _order
from ._augment import Augment, on_host
from ._decode import UnreadableImage, load
from ._pipeline import Pipeline, pipeline
from ._preprocess import Preprocess, default_preprocess, sample_shapes
from ._source import Source, match_classes
from ._workers import Job, channels_first, prefetched, store, upload, worker_count

log = logging.getLogger("fnrobust")

_STREAM = 0xDA7A  # Keeps the loader's draws apart from others made with the same seed.
_PLANNED_EXAMPLES = 2**15
_RESIDENT_CPU_BYTES = 2**26
_RESIDENT_GPU_SHARE = 1 / 16
_SUBSTITUTES = 100

_on_device: WeakKeyDictionary[Source, dict[torch.device, Tensor]] = WeakKeyDictionary()


class Loader:
    """Training batches, each a function of the seed and its step alone.

    Neither the workers nor the number of processes change which examples a step has or how
    they are augmented, and any step can be reached at once. Each epoch is a new permutation,
    less its incomplete last batch. The loader does the crops and policies of `augment` that
    need one image at a time. `fit` does the rest; in a loop of your own, call `batch_augment`.

    Args:
        batch_size: Examples in a step, over all processes.
        preprocess: By default `default_preprocess(source)`.
        workers: Threads that read images. By default one for each core, up to 16.
        second: Another source, such as generated images, matched to the first one's classes.
        ratio: `second` fills ⌊ratio · batch_size⌋ places of each batch, or under Mixup and
            CutMix the even number below. An epoch ends when either source does.
        repeats: Passes over the data in an epoch.
        epoch_size: Examples in an epoch, in place of `repeats`.
        skip_unreadable: Replace a damaged image by another, and add it to `skipped`.
        mean: The colour of the policy's "mean" fill, for each channel. By default mid-grey.

    Attributes:
        steps_per_epoch: At least 1. A source smaller than a batch is repeated to fill it.
        skipped: The damaged images that this process has met.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        preprocess: Preprocess | None = None,
        augment: Augment | None = None,
        *,
        seed: int = 0,
        workers: int | None = None,
        second: Source | None = None,
        ratio: float = 0.5,
        repeats: int = 1,
        epoch_size: int | None = None,
        skip_unreadable: bool = False,
        mean: Sequence[float] | None = None,
    ) -> None:
        check_range("batch_size", batch_size, at_least=1, at_most=2**20)
        check_range("ratio", ratio, above=0, below=1)
        check_range("repeats", repeats, at_least=1)
        check_range("epoch_size", epoch_size, at_least=batch_size)
        if epoch_size is not None and repeats != 1:
            raise InputError("Give either repeats or epoch_size: each sets an epoch's length.")
        self.batch_size = batch_size
        self.preprocess = preprocess or default_preprocess(source)
        self.augment = augment or Augment()
        self.skipped: set[str] = set()
        self._key = random.fold(random.key(seed), _STREAM)
        self._workers, self.skips = worker_count(workers), skip_unreadable
        self.source, self.second = source, second
        self.mean = None if mean is None else tuple(mean)
        self._full_size = self.preprocess.size or sample_shapes(source, 1)[0][:2]
        self.size_at(0)

        self._sources, self._shares = [source], [batch_size]
        if second is not None:
            share = int(ratio * batch_size + 1e-9)
            share -= share % 2 if self.augment.mixes else 0
            if not 0 < share < batch_size:
                raise InputError(f"A ratio of {ratio} leaves a batch of {batch_size} one source.")
            self._sources.append(match_classes(second, source.classes))
            self._shares = [batch_size - share, share]
        self._origin = _order.from_second(batch_size, batch_size - self._shares[0]).long()
        parts = zip(self._sources, self._shares, strict=True)
        steps = min(len(part) * repeats // share for part, share in parts)
        self.steps_per_epoch = max(steps, 1) if epoch_size is None else epoch_size // batch_size

    def size_at(self, epoch: int) -> tuple[int, int]:
        """Height and width of the images in an epoch, counted from 0."""
        return self.augment.size_at(epoch, self._full_size)

    def batches(
        self, start: int = 0, stop: int | None = None, world: World | None = None
    ) -> Generator[Batch, None, None]:
        """This process's share of the steps from `start` up to `stop`, by default one epoch on.

        Steps count from 0 through all epochs. `x` is uint8, N×C×H×W, on the world's device, and
        `index` gives each example's place in the whole batch. With augmentation splits, all of
        one view comes before the next. Close the generator to stop its threads early.
        """
        world = world or World()
        steps = range(start, start + self.steps_per_epoch if stop is None else stop)
        in_pairs = self.augment.mixes and world.size > 1
        if self.batch_size % (world.size * (2 if in_pairs else 1)):
            raise InputError(
                f"The batch size, {self.batch_size}, must divide among {world.size} processes"
                + (" in shares of even size, for Mixup or CutMix." if in_pairs else ".")
            )
        places = _order.places(self.batch_size, world.rank, world.size)
        views = torch.arange(self.augment.splits)[:, None]
        index = upload((views * self.batch_size + places).flatten(), world.device)
        if self._fits_on(world.device):
            return self._resident(steps, places, index)
        return prefetched(self._jobs(steps, places, index), self._workers, world.device)

    def _plan(self, steps: range, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some steps at a time, with the row of its source that each place takes in each."""
        stride = max(_PLANNED_EXAMPLES // len(places), 1)
        for first in steps[::stride]:
            some = torch.arange(first, min(first + stride, steps.stop))[:, None]
            epoch, within = some // self.steps_per_epoch, some % self.steps_per_epoch
            rows = torch.empty(len(some), len(places), dtype=torch.int64)
            for i, (source, share) in enumerate(zip(self._sources, self._shares, strict=True)):
                own = self._origin[places] == i
                turn = within * share + ((self._origin == i).cumsum(0) - 1)[places[own]]
                key = random.fold(random.fold(self._key, i), epoch)
                key = random.fold(key, turn // len(source))
                rows[:, own] = _order.shuffled(key, turn % len(source), len(source))
            yield some, rows

    def _is_ready(self, size: tuple[int, int]) -> bool:
        """Whether the sources are arrays that need no work on the host."""
        ready = all(_is_ready(source, self.preprocess, size) for source in self._sources)
        return ready and not on_host(self.augment)

    def _fits_on(self, device: torch.device) -> bool:
        height, width = self.size_at(0)
        if self.augment.min_size or not self._is_ready((height, width)):
            return False
        room: float = _RESIDENT_CPU_BYTES
        if device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory * _RESIDENT_GPU_SHARE
        return sum(map(len, self._sources)) * height * width * self.preprocess.channels <= room

    def _resident(
        self, steps: range, places: Tensor, index: Tensor
    ) -> Generator[Batch, None, None]:
        """Batches from arrays kept on the device: with one source, a single kernel for each."""
        device, origin = index.device, self._origin[places].repeat(self.augment.splits)
        images = [_resident_images(source, device) for source in self._sources]
        is_second = upload(origin == 1, device)[:, None, None, None]
        for _, rows in self._plan(steps, places):
            rows = rows.repeat(1, self.augment.splits)
            each = [rows * (origin == i) for i in range(len(images))]
            labels = [s.labels[r.numpy()] for s, r in zip(self._sources, each, strict=True)]
            y = upload(torch.from_numpy(np.choose(origin.numpy(), labels)).long(), device)
            each = [upload(r, device) for r in each]
            for i in range(len(rows)):
                x = images[0].index_select(0, each[0][i])
                if len(images) == 2:
                    x = torch.where(is_second, images[1].index_select(0, each[1][i]), x)
                yield Batch(x, y[i].clone(), index)

    def _jobs(self, steps: range, places: Tensor, index: Tensor) -> Iterator[Job]:
        origin, channels = self._origin[places].numpy(), self.preprocess.channels
        size, views = None, None
        for some, rows in self._plan(steps, places):
            seeds = random.fold(random.fold(random.fold(self._key, -1), some), places)
            for step, row, seed in zip(some.flatten().tolist(), rows, seeds, strict=True):
                if size != (size := self.size_at(step // self.steps_per_epoch)):
                    views = None
                    if not self._is_ready(size):
                        views = pipeline(self.preprocess, self.augment, size, self.mean)
                fill = partial(self._fill, views, origin, row.numpy(), seed.numpy())
                shape = (self.augment.splits, len(places), *size, channels)
                yield Job(shape, index, fill, whole=views is None)

    def _fill(
        self,
        views: Pipeline | None,
        origin: np.ndarray,
        rows: np.ndarray,
        seeds: np.ndarray,
        part: np.ndarray,
        x: np.ndarray,
        y: np.ndarray,
    ) -> None:
        for number, source in enumerate(self._sources):
            own = part[origin[part] == number]
            if views is None:
                assert source.take is not None
                x[:, own], y[:, own] = source.take(rows[own]), source.labels[rows[own]]
                continue
            for i in own.tolist():
                row, image = self._readable(source, int(rows[i]), int(seeds[i]))
                store(x[:, i], views(image, int(seeds[i])), source, row)
                y[:, i] = source.labels[row]

    def _readable(self, source: Source, row: int, seed: int) -> tuple[int, Image.Image]:
        for attempt in range(_SUBSTITUTES if self.skips else 0):
            try:
                return row, load(source, row)
            except UnreadableImage as error:
                if (where := f"{source.name}: {source.locate(row)}") not in self.skipped:
                    self.skipped.add(where)
                    log.warning("%s It is skipped (%d so far).", error, len(self.skipped))
                row = int(random.randint(random.fold(torch.tensor(seed), attempt), len(source)))
        return row, load(source, row)


def eval_batches(
    source: Source,
    preprocess: Preprocess,
    batch_size: int,
    world: World | None = None,
    *,
    workers: int | None = None,
) -> Generator[Batch, None, None]:
    """This process's share of a source, in order. Together they see each example exactly once.

    `x` is uint8, N×C×H×W, on the world's device, and `index` is the position in `source`.
    `batch_size` is the total over the processes. Nothing is padded, so some may get fewer
    batches than others, or none. An unreadable image is always an error.
    """
    check_range("batch_size", batch_size, at_least=1)
    world = world or World()
    size = preprocess.size or sample_shapes(source, 1)[0][:2]
    ready = _is_ready(source, preprocess, size)

    def fill(rows: np.ndarray, part: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        y[0, part] = source.labels[rows[part]]
        if ready and source.take is not None:
            x[0, part] = source.take(rows[part])
            return
        for i, row in zip(part.tolist(), rows[part].tolist(), strict=True):
            store(x[:, i], [preprocess(load(source, row))], source, row)

    def jobs() -> Iterator[Job]:
        own, share = range(world.rank, len(source), world.size), max(batch_size // world.size, 1)
        for first in range(0, len(own), share):
            rows = np.array(own[first : first + share])
            shape = (1, len(rows), *size, preprocess.channels)
            yield Job(shape, torch.from_numpy(rows), partial(fill, rows), whole=ready)

    return prefetched(jobs(), worker_count(workers), world.device)


def _is_ready(source: Source, preprocess: Preprocess, size: tuple[int, int]) -> bool:
    """Whether a source is an array that `preprocess` would leave as it is, at `size`."""
    crops = preprocess.size is not None and preprocess.crop_fraction < 1
    if source.take is None or crops:
        return False
    return sample_shapes(source) == [(*size, preprocess.channels)]


def _resident_images(source: Source, device: torch.device) -> Tensor:
    """All images, N×C×H×W. Loaders of one source, as in a sweep, share them."""
    copies = _on_device.setdefault(source, {})
    if device not in copies:
        assert source.take is not None
        height, width, channels = sample_shapes(source)[0]
        images = torch.empty(len(source), channels, height, width, dtype=torch.uint8, device=device)
        stride = max(2**24 // images[0].numel(), 1)
        for first in range(0, len(source), stride):
            part = source.take(np.arange(first, min(first + stride, len(source))))
            images[first : first + stride] = channels_first(torch.from_numpy(part).to(device))
        copies[device] = images
    return copies[device]
