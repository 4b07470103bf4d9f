"""Batches for training."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ... import random
from ...errors import InputError, check_range
from ...parallel import World
from ...tree.types import Batch
from .._decode import UnreadableImage, load_exactly
from .._reader import Pixels
from ..source import Source, dtype_of, match_classes, reader_of, where
from ..transforms.augment import Augment, on_host
from ..transforms.pipeline import Pipeline, pipeline
from ..transforms.preprocess import Preprocess, default_preprocess, is_ready, size_of
from . import order as _order
from .prefetch import Job, Prefetcher, like, store, upload
from .workers import staff_for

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

    A source that `open_data` made from an iterable of batches keeps that iterable's order. It is
    read again in each epoch, and a step within an epoch is reached by reading up to it.

    Args:
        batch_size: Examples in a step, over all processes.
        preprocess: By default `default_preprocess(source)`.
        workers: Processes that read and augment images. By default one for each core, up to 16.
            With 0, and for a `Source` with a `read` of your own, threads do it.
        second: Another source, such as generated images, matched to the first one's classes.
        ratio: `second` fills ⌊ratio · batch_size⌋ places of each batch, or under Mixup and
            CutMix the even number below. An epoch ends when either source does.
        repeats: Passes over the data in an epoch.
        epoch_size: Examples in an epoch, in place of `repeats`.
        skip_unreadable: Replace a damaged image by another, and add it to `skipped`.
        mean: The colour of the policy's "mean" fill, for each channel. By default mid-grey.

    Attributes:
        steps_per_epoch: At least 1. A source smaller than a batch is repeated to fill it.
        examples: How many positions there are: those of `source`, and then those of `second`.
            It is None for an iterable, whose examples have none.
        order: Numbers that decide the order of the examples, for a saved state to compare.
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
        self.skips = skip_unreadable
        self.source, self.second = source, second
        self.mean = None if mean is None else tuple(mean)
        self._full_size = size_of(source, self.preprocess)
        self.size_at(0)

        self._sources, self._shares = [source], [batch_size]
        if second is not None:
            share = int(ratio * batch_size + 1e-9)
            share -= share % 2 if self.augment.mixes else 0
            if not 0 < share < batch_size:
                raise InputError(f"A ratio of {ratio} leaves a batch of {batch_size} one source.")
            self._sources.append(match_classes(second, source.classes))
            self._shares = [batch_size - share, share]
        self.order = [int(self._key), *self._shares]
        self._origin = _order.from_second(batch_size, batch_size - self._shares[0]).long()
        parts = zip(self._sources, self._shares, strict=True)
        steps = min(len(part) * repeats // share for part, share in parts)
        self.steps_per_epoch = max(steps, 1) if epoch_size is None else epoch_size // batch_size

        self._stream, readers = reader_of(source).stream, list(map(reader_of, self._sources))
        if any(reader.stream for reader in readers):
            self._check_stream()
        self.examples = None if self._stream else sum(map(len, self._sources))
        self._dtype = dtype_of(self._sources)
        self._pipelines: dict[tuple[int, int], Pipeline | None] = {}
        heavy = bool(self.augment.min_size) or self._pipeline(self.size_at(0)) is not None
        self._staff = staff_for(readers, workers, heavy=heavy)
        self._idle: dict[int, Prefetcher] | None = None

    def size_at(self, epoch: int) -> tuple[int, int]:
        """Height and width of the images in an epoch, counted from 0."""
        return self.augment.size_at(epoch, self._full_size)

    @contextmanager
    def keep_workers(self) -> Iterator[None]:
        """Within this, `batches` uses the same workers again, where it would start new ones."""
        outer, self._idle = self._idle, {}
        try:
            yield
        finally:
            idle, self._idle = self._idle, outer
            for prefetcher in (idle or {}).values():
                prefetcher.close()

    def batches(
        self,
        start: int = 0,
        stop: int | None = None,
        world: World | None = None,
        *,
        positions: bool = False,
    ) -> Generator[Batch, None, None]:
        """This process's share of the steps from `start` up to `stop`, by default one epoch on.

        Steps count from 0 through all epochs. `x` is N×C×H×W on the world's device: uint8, or
        float32 if a source has floats. `index` gives each example's place in the whole batch.
        With augmentation splits, all of one view comes before the next. Close the generator to
        stop its workers early.

        Args:
            positions: Set each batch's `position` to its examples' rows in `source`, after which
                come those of `second`. The views of an image share its position.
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
        if self._stream:
            return self._streamed(steps, places, index)
        read = self._resident if self._fits_on(world.device) else self._prefetched
        return read(steps, places, index, positions)

    def _plan(self, steps: range, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some steps at a time, with the position of the example that each place takes in each."""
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
            yield some, rows + self._origin[places] * len(self.source)

    def _seeds(self, steps: Tensor | int, places: Tensor) -> np.ndarray:
        return random.fold(random.fold(random.fold(self._key, -1), steps), places).numpy()

    def _labels(self, positions: np.ndarray) -> Tensor:
        first = positions < len(self.source)
        labels = self.source.labels[positions * first].astype(np.int64)
        if self.second is not None:
            labels[~first] = self._sources[1].labels[positions[~first] - len(self.source)]
        return torch.from_numpy(labels)

    def _pipeline(self, size: tuple[int, int]) -> Pipeline | None:
        """The work on each image of this size, or None for arrays that need none."""
        if size not in self._pipelines:
            ready = all(is_ready(source, self.preprocess, size) for source in self._sources)
            idle = ready and not on_host(self.augment)
            made = None if idle else pipeline(self.preprocess, self.augment, size, self.mean)
            self._pipelines[size] = made
        return self._pipelines[size]

    def _shape(self, epoch: int, count: int) -> tuple[int, int, int, int, int]:
        return self.augment.splits, count, self.preprocess.channels, *self.size_at(epoch)

    def _fits_on(self, device: torch.device) -> bool:
        height, width = self.size_at(0)
        if self.augment.min_size or self._pipeline((height, width)) is not None:
            return False
        room: float = _RESIDENT_CPU_BYTES
        if device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory * _RESIDENT_GPU_SHARE
        each = height * width * self.preprocess.channels * self._dtype.itemsize
        alike = all(dtype_of([source]) == self._dtype for source in self._sources)
        return alike and sum(map(len, self._sources)) * each <= room

    def _resident(
        self, steps: range, places: Tensor, index: Tensor, positions: bool
    ) -> Generator[Batch, None, None]:
        """Batches from arrays kept on the device: with one source, a single kernel for each."""
        device, origin = index.device, self._origin[places].repeat(self.augment.splits)
        images = [_resident_images(source, device) for source in self._sources]
        is_second = upload(origin == 1, device)[:, None, None, None]
        for _, planned in self._plan(steps, places):
            planned = planned.repeat(1, self.augment.splits)
            y, rows = upload(self._labels(planned.numpy()), device), upload(planned, device)
            each = [rows]
            if len(images) == 2:
                each = [rows.clamp(max=len(images[0]) - 1), (rows - len(images[0])).clamp(min=0)]
            for i in range(len(rows)):
                x = images[0].index_select(0, each[0][i])
                if len(images) == 2:
                    x = torch.where(is_second, images[1].index_select(0, each[1][i]), x)
                batch = Batch(x, y[i].clone(), index)
                yield batch.at(rows[i].clone()) if positions else batch

    def _prefetched(
        self, steps: range, places: Tensor, index: Tensor, positions: bool
    ) -> Generator[Batch, None, None]:
        count, device = len(places), index.device
        largest = self._shape(self.augment.ramp_epochs[1] + 1, count)
        prefetcher = (self._idle or {}).pop(count, None)
        prefetcher = prefetcher or Prefetcher(self._fill, self._staff, largest, self._dtype)
        try:
            with closing(prefetcher.filled(self._jobs(steps, places), device)) as filled:
                for x, parts in filled:
                    self._note([each for _, skipped in parts for each in skipped])
                    rows = np.concatenate([rows for rows, _ in parts] * self.augment.splits)
                    batch = Batch(x, upload(self._labels(rows), device), index)
                    yield batch.at(upload(torch.from_numpy(rows), device)) if positions else batch
        finally:
            if self._idle is None or self._idle.setdefault(count, prefetcher) is not prefetcher:
                prefetcher.close()

    def _jobs(self, steps: range, places: Tensor) -> Iterator[Job]:
        for some, planned in self._plan(steps, places):
            columns = zip(planned.numpy(), self._seeds(some, places), strict=True)
            for step, own in zip(some.flatten().tolist(), columns, strict=True):
                shape = self._shape(step // self.steps_per_epoch, len(places))
                yield Job(shape, own, whole=self._pipeline(shape[3:]) is None)

    def _fill(
        self, x: np.ndarray, positions: np.ndarray, seeds: np.ndarray
    ) -> tuple[np.ndarray, list[tuple[str, str]]]:
        """A worker's task. It returns the positions that it did read, and those that it skipped."""
        views, positions = self._pipeline((x.shape[2], x.shape[3])), positions.copy()
        is_second = positions >= len(self.source)
        skipped: list[tuple[str, str]] = []
        for number, source in enumerate(self._sources):
            own, first = np.flatnonzero(is_second == number), number * len(self.source)
            if views is None and len(own):
                assert source.take is not None
                x[:, own] = like(x, source.take(positions[own] - first))
            elif views is not None:
                for i, seed in zip(own.tolist(), seeds[own].tolist(), strict=True):
                    row, image = self._readable(source, int(positions[i]) - first, seed, skipped)
                    store(x[:, i], views(image, seed), partial(where, source, row))
                    positions[i] = first + row
        return positions, skipped

    def _readable(
        self, source: Source, row: int, seed: int, skipped: list[tuple[str, str]]
    ) -> tuple[int, Pixels]:
        for attempt in range(_SUBSTITUTES if self.skips else 0):
            try:
                return row, load_exactly(source, row, seed)
            except UnreadableImage as error:
                skipped.append((f"{source.name}: {source.locate(row)}", str(error)))
                row = int(random.randint(random.fold(torch.tensor(seed), attempt), len(source)))
        return row, load_exactly(source, row, seed)

    def _note(self, skipped: list[tuple[str, str]]) -> None:
        for image, error in skipped:
            if image not in self.skipped:
                self.skipped.add(image)
                log.warning("%s It is skipped (%d so far).", error, len(self.skipped))

    def _check_stream(self) -> None:
        if self.second is not None:
            raise InputError("An iterable of batches cannot be mixed with a second source.")
        if not np.array_equal(self.source.labels, self._stream.labels):
            raise InputError(
                f"The labels of {self.source.name} come with its batches, so they cannot be "
                "given noise. Give a Dataset instead."
            )

    def _streamed(
        self, steps: range, places: Tensor, index: Tensor
    ) -> Generator[Batch, None, None]:
        """Every process reads the whole iterable, and keeps the examples at its own places."""
        examples: Iterator[tuple[Pixels, int]] = iter(())
        name = f"an image of {self.source.name}"
        for step in steps:
            epoch, within = divmod(step, self.steps_per_epoch)
            if within == 0 or step == steps.start:
                seed = int(random.fold(random.fold(self._key, -2), epoch))
                examples = islice(self._stream.endless(seed), within * self.batch_size, None)
            whole = list(islice(examples, self.batch_size))
            own = [whole[place] for place in places.tolist()]
            x = torch.empty(self._shape(epoch, len(own)), dtype=self._dtype)
            views, target = self._pipeline(self.size_at(epoch)), x.permute(1, 0, 3, 4, 2).numpy()
            assert views is not None
            for i, seed in enumerate(self._seeds(step, places).tolist()):
                store(target[i], views(own[i][0], seed), lambda: name)
            y = torch.tensor([label for _, label in own] * self.augment.splits)
            yield Batch(upload(x, index.device).flatten(0, 1), upload(y, index.device), index)


def _resident_images(source: Source, device: torch.device) -> Tensor:
    """All images, N×C×H×W. Loaders of one source, as in a sweep, share them."""
    copies = _on_device.setdefault(source, {})
    if device not in copies:
        assert source.take is not None
        height, width, channels = source.take(np.zeros(1, np.int64)).shape[1:]
        shape, dtype = (len(source), channels, height, width), dtype_of([source])
        images = torch.empty(shape, dtype=dtype, device=device)
        stride = max(2**24 // images[0].numel(), 1)
        for first in range(0, len(source), stride):
            part = source.take(np.arange(first, min(first + stride, len(source))))
            images[first : first + stride] = torch.from_numpy(part).to(device).permute(0, 3, 1, 2)
        copies[device] = images
    return copies[device]
