"""The loader of training batches.

It has three ways to make one: from small arrays that stay on the device, by workers that read and
augment each image, or from an iterable of batches.
"""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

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
from . import resident
from .order import Order, places_of_process
from .prefetch import Job, Prefetcher, as_type_of, upload, write_views
from .workers import choose_workers

log = logging.getLogger("fnrobust")

_STREAM = 0xDA7A  # Keeps the loader's draws apart from others made with the same seed.
_SUBSTITUTES = 100

Batches = Generator[Batch, None, None]
Skipped = list[tuple[str, str]]
"""The name of each damaged image, with its error."""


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
        self.source = source
        self.second = second
        self.batch_size = batch_size
        self.preprocess = preprocess or default_preprocess(source)
        self.augment = augment or Augment()
        self.mean = None if mean is None else tuple(mean)
        self.skips = skip_unreadable
        self.skipped: set[str] = set()
        self._full_size = size_of(source, self.preprocess)
        first_size = self.size_at(0)

        self._sources = [source]
        shares: tuple[int, ...] = (batch_size,)
        if second is not None:
            shares = _shares(batch_size, ratio, in_pairs=self.augment.mixes)
            self._sources.append(match_classes(second, source.classes))
        lengths = tuple(len(each) for each in self._sources)
        if epoch_size is None:
            steps = [length * repeats // n for length, n in zip(lengths, shares, strict=True)]
            self.steps_per_epoch = max(min(steps), 1)
        else:
            self.steps_per_epoch = epoch_size // batch_size
        key = random.fold(random.key(seed), _STREAM)
        self._order = Order(key, lengths, shares, self.steps_per_epoch)
        self.order = [int(key), *shares]

        readers = [reader_of(each) for each in self._sources]
        self._stream = readers[0].stream
        if any(reader.stream for reader in readers):
            self._check_stream()
        self.examples = None if self._stream else sum(lengths)
        self._dtype = dtype_of(self._sources)
        self._pipelines: dict[tuple[int, int], Pipeline | None] = {}
        has_ramp = self.augment.min_size is not None
        self._transforms_images = has_ramp or self._pipeline(first_size) is not None
        self._workers = choose_workers(readers, workers, heavy=self._transforms_images)
        self._idle: dict[int, Prefetcher] | None = None  # By the size of their batches.

    def size_at(self, epoch: int) -> tuple[int, int]:
        """Height and width of the images in an epoch, counted from 0."""
        return self.augment.size_at(epoch, self._full_size)

    @contextmanager
    def keep_workers(self) -> Iterator[None]:
        """Within this, `batches` uses the same workers again, where it would start new ones."""
        outer = self._idle
        idle: dict[int, Prefetcher] = {}
        self._idle = idle
        try:
            yield
        finally:
            self._idle = outer
            for prefetcher in idle.values():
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
        places = places_of_process(self.batch_size, world.rank, world.size)
        views = torch.arange(self.augment.splits)[:, None]
        index = upload((views * self.batch_size + places).flatten(), world.device)
        if self._stream:
            return self._from_stream(steps, places, index)
        height, width = self.size_at(0)
        values = height * width * self.preprocess.channels
        if not self._transforms_images and resident.fits_on(world.device, self._sources, values):
            return self._from_device(steps, places, index, positions)
        return self._from_workers(steps, places, index, positions)

    def _labels(self, positions: np.ndarray) -> Tensor:
        in_first = positions < len(self.source)
        labels = np.empty(positions.shape, np.int64)
        labels[in_first] = self.source.labels[positions[in_first]]
        if self.second is not None:
            labels[~in_first] = self._sources[1].labels[positions[~in_first] - len(self.source)]
        return torch.from_numpy(labels)

    def _pipeline(self, size: tuple[int, int]) -> Pipeline | None:
        """The work on each image of this size, or None for arrays that need none."""
        if size not in self._pipelines:
            ready = all(is_ready(source, self.preprocess, size) for source in self._sources)
            if ready and not on_host(self.augment):
                self._pipelines[size] = None
            else:
                self._pipelines[size] = pipeline(self.preprocess, self.augment, size, self.mean)
        return self._pipelines[size]

    def _shape(self, epoch: int, count: int) -> tuple[int, int, int, int, int]:
        return self.augment.splits, count, self.preprocess.channels, *self.size_at(epoch)

    def _from_device(self, steps: range, places: Tensor, index: Tensor, positions: bool) -> Batches:
        images = [resident.resident_images(source, index.device) for source in self._sources]
        for _, planned in self._order.plan(steps, places):
            planned = planned.repeat(1, self.augment.splits)
            labels = upload(self._labels(planned.numpy()), index.device)
            for rows, y in zip(upload(planned, index.device), labels, strict=True):
                batch = Batch(resident.gather(images, rows), y.clone(), index)
                yield batch.at(rows.clone()) if positions else batch

    def _from_workers(
        self, steps: range, places: Tensor, index: Tensor, positions: bool
    ) -> Batches:
        device = index.device
        with (
            self._prefetcher(len(places)) as prefetcher,
            closing(prefetcher.filled(self._jobs(steps, places), device)) as filled,
        ):
            for x, parts in filled:
                for _, skipped in parts:
                    self._warn_of(skipped)
                rows = np.tile(np.concatenate([rows for rows, _ in parts]), self.augment.splits)
                batch = Batch(x, upload(self._labels(rows), device), index)
                yield batch.at(upload(torch.from_numpy(rows), device)) if positions else batch

    @contextmanager
    def _prefetcher(self, count: int) -> Iterator[Prefetcher]:
        """Workers for batches of `count` examples: idle ones if any were kept, or else new ones."""
        if self._idle is not None and count in self._idle:
            prefetcher = self._idle.pop(count)
        else:
            largest = self._shape(self.augment.ramp_epochs[1] + 1, count)
            prefetcher = Prefetcher(self._fill, self._workers, largest, self._dtype)
        try:
            yield prefetcher
        finally:
            if self._idle is not None and count not in self._idle:
                self._idle[count] = prefetcher
            else:
                prefetcher.close()

    def _jobs(self, steps: range, places: Tensor) -> Iterator[Job]:
        for some, planned in self._order.plan(steps, places):
            seeds = self._order.augmentation_seeds(some, places)
            for i, step in enumerate(some.flatten().tolist()):
                shape = self._shape(step // self.steps_per_epoch, len(places))
                is_cheap = self._pipeline(shape[3:]) is None
                yield Job(shape, (planned[i].numpy(), seeds[i]), whole=is_cheap)

    def _fill(
        self, x: np.ndarray, positions: np.ndarray, seeds: np.ndarray
    ) -> tuple[np.ndarray, Skipped]:
        """A worker's task. It returns the positions that it did read, and the images it skipped."""
        make_views = self._pipeline((x.shape[2], x.shape[3]))
        read = positions.copy()
        skipped: Skipped = []
        first = 0
        for source in self._sources:
            own = np.flatnonzero((positions >= first) & (positions < first + len(source)))
            if make_views is not None:
                for i in own.tolist():
                    seed = int(seeds[i])
                    row, image = self._load(source, int(positions[i]) - first, seed, skipped)
                    write_views(x[:, i], make_views(image, seed), partial(where, source, row))
                    read[i] = first + row
            elif len(own):
                assert source.take is not None
                x[:, own] = as_type_of(x, source.take(positions[own] - first))
            first += len(source)
        return read, skipped

    def _load(self, source: Source, row: int, seed: int, skipped: Skipped) -> tuple[int, Pixels]:
        """The row and its image, or those of a random substitute if damaged images are skipped."""
        for attempt in range(_SUBSTITUTES if self.skips else 0):
            try:
                return row, load_exactly(source, row, seed)
            except UnreadableImage as error:
                skipped.append((f"{source.name}: {source.locate(row)}", str(error)))
                row = int(random.randint(random.fold(torch.tensor(seed), attempt), len(source)))
        return row, load_exactly(source, row, seed)

    def _warn_of(self, skipped: Skipped) -> None:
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

    def _from_stream(self, steps: range, places: Tensor, index: Tensor) -> Batches:
        """Every process reads the whole iterable, and keeps the examples at its own places."""
        examples: Iterator[tuple[Pixels, int]] = iter(())
        name = f"an image of {self.source.name}"
        for step in steps:
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            if step_in_epoch == 0 or step == steps.start:
                from_start = self._stream.endless(self._order.stream_seed(epoch))
                examples = islice(from_start, step_in_epoch * self.batch_size, None)
            whole = list(islice(examples, self.batch_size))
            own = [whole[place] for place in places.tolist()]
            seeds = self._order.augmentation_seeds(step, places).tolist()
            make_views = self._pipeline(self.size_at(epoch))
            assert make_views is not None
            x = torch.empty(self._shape(epoch, len(own)), dtype=self._dtype)
            by_example = x.permute(1, 0, 3, 4, 2).numpy()
            for target, (image, _), seed in zip(by_example, own, seeds, strict=True):
                write_views(target, make_views(image, seed), lambda: name)
            y = torch.tensor([label for _, label in own]).repeat(self.augment.splits)
            yield Batch(upload(x, index.device).flatten(0, 1), upload(y, index.device), index)


def _shares(batch_size: int, ratio: float, *, in_pairs: bool) -> tuple[int, int]:
    """The places of a batch that the first source fills, and those of the second."""
    second = int(ratio * batch_size + 1e-9)
    if in_pairs:
        second -= second % 2
    if not 0 < second < batch_size:
        raise InputError(f"A ratio of {ratio} leaves a batch of {batch_size} one source.")
    return batch_size - second, second
