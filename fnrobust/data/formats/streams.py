"""Iterables of batches, which have no random access: copied to disk, or read anew in each epoch."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from ...errors import InputError
from .._decode import PEAK, check_peak
from .._reader import Pixels, Reader, as_floats, identity, is_float
from ..labels import nfc_text
from ..limit import is_grouped
from ..options import NO_OPTIONS, ReadOptions
from ..source import Source, labelled, reader_of, with_warnings
from .examples import Example, Generators, examples_in

MOST_EXAMPLES = 2_000_000
"""An iterable of unknown length that goes on past this is taken to be endless."""

MOST_BYTES = 2**35

_SAMPLE = 512
_LOOK_AHEAD = 256
_LARGEST_CLASS = 50_000
"""An iterable that begins with so many images of one class is taken to have no other."""
_END = object()


class Batches(NamedTuple):
    """An iterable of batches, with what messages call it and how to read it."""

    iterable: Iterable[Any]
    name: str
    options: ReadOptions

    def one_pass(self, seed: int = 0) -> Iterator[Example]:
        """The examples, with the global generators in a state of their own that `seed` decides."""
        generators = Generators(seed)
        with generators.in_use():
            items = iter(self.iterable)
        while True:
            with generators.in_use():
                item = next(items, _END)
            if item is _END:
                return
            yield from examples_in(item, self.name, self.options)


@dataclass(frozen=True, eq=False)
class Stream:
    """An iterable that training reads again in each epoch.

    Attributes:
        sample: Its first examples, from which sizes and statistics are taken.
        labels: Those of its source. Classes can be renumbered, but no single label can change.
        numbers: The class number for each label that it may give.
        most: How far its first pass was read, if not to the end.
        held_out: The identities of the images that are kept out of training.
        known: The identities of all its images, if any other might be a changed held-out one.
    """

    batches: Batches
    sample: Source
    labels: np.ndarray
    numbers: dict[Any, int]
    most: int | None
    held_out: frozenset[int] = frozenset()
    known: frozenset[int] | None = None

    @property
    def name(self) -> str:
        return self.batches.name

    def relabelled(self, table: np.ndarray) -> "Stream":
        numbers = {key: int(table[i]) for key, i in self.numbers.items() if table[i] >= 0}
        return replace(self, labels=table[self.labels], numbers=numbers)

    def number_of(self, label: Any) -> int:
        key = _key(label)
        if key not in self.numbers:
            raise InputError(
                f"The label {label!r} is not among the classes that {self.name} had in its first "
                "pass."
            )
        return self.numbers[key]

    def endless(self, seed: int) -> Iterator[tuple[Pixels, int]]:
        """Images and class numbers, from one pass after another."""
        for turn in count():
            is_empty = True
            for image, label in self.batches.one_pass(seed + turn):
                if self.held_out and self._is_held_out(identity(image)):
                    continue
                is_empty = False
                yield image, self.number_of(label)
            if is_empty:
                raise InputError(f"A new pass over {self.name} gave no images to train on.")

    def _is_held_out(self, image: int) -> bool:
        if self.known is not None and image not in self.known and image not in self.held_out:
            raise _cannot_hold_out(self.name)
        return image in self.held_out


def spooled(batches: Batches, classes: Sequence[str] | None, most: int | None) -> Source:
    """One pass, kept in a temporary file."""
    return _spool(_first_pass(batches, most), batches.name, classes, batches.options)


def streamed(batches: Batches, classes: Sequence[str] | None, most: int | None) -> Source:
    """A source for `Loader` alone. One pass finds its length and classes, and keeps no images."""
    name = batches.name
    labels, known = [], []
    for image, label in _first_pass(batches, most):
        labels.append(label)
        known.append(identity(image))
        if most is not None and len(labels) > most:
            raise InputError(
                f"The images of {name} come sorted by class, so a limit would take only the first "
                "classes. Shuffle them, or give a Dataset."
            )
    source = labelled(name, labels, classes, batches.options, read=None)
    again = islice(batches.one_pass(), min(len(source), _SAMPLE))
    first = next(again, None)
    if first is None:
        raise InputError(f"A second pass over {name} gave nothing. Give it as iter(data).")
    sample = _spool(((image, 0) for image, _ in chain([first], again)), name, None, NO_OPTIONS)
    read = reader_of(sample).pixels
    repeatable = [identity(read(i, None)) for i in range(len(sample))] == known[: len(sample)]

    def pixels(row: int, seed: int | None) -> Pixels:
        raise InputError("it is an iterable, which can only be read in order, by a Loader")

    stopped_at = most if len(source) == most else None
    reader = replace(
        reader_of(sample),
        pixels=pixels,
        identities=partial(np.take, np.array(known, np.uint64)),
        repeatable=repeatable,
        stream=Stream(batches, sample, source.labels, _numbers(labels, source), stopped_at),
    )
    source = replace(source, read=reader)
    if repeatable:
        return source
    return with_warnings(
        source,
        f"The batches of {name} depend on a generator or a state of its own, so they cannot be "
        "repeated, and a resumed run will not see the same ones.",
    )


def hold_out_of_stream(source: Source, rows: np.ndarray) -> tuple[Source, Source]:
    """Copy the examples at some rows of a pass, and skip the same images in later passes."""
    reader, wanted = reader_of(source), set(rows.tolist())
    stream = reader.stream
    assert stream is not None and reader.identities is not None
    examples = islice(stream.batches.one_pass(), max(wanted) + 1)
    chosen = (
        (image, stream.number_of(label))
        for row, (image, label) in enumerate(examples)
        if row in wanted
    )
    held = _spool(chosen, stream.name, None, NO_OPTIONS)
    held = replace(source, labels=held.labels, read=held.read, take=held.take, warnings=())
    kept_out = frozenset(identity(reader_of(held).pixels(i, None)) for i in range(len(held)))
    first_pass = reader.identities(np.arange(len(source)))
    known, is_whole = _every_image(stream)
    if not known.issuperset([*first_pass.tolist(), *kept_out]):
        if not stream.batches.options.guess:
            raise _cannot_hold_out(stream.name)
        held = with_warnings(
            held, f"The validation's figures are too high. {_cannot_hold_out(stream.name)}"
        )
    checked = known if is_whole and not stream.batches.options.guess else None
    kept = ~np.isin(first_pass, np.array(list(kept_out), np.uint64))
    stream = replace(stream, labels=source.labels[kept], held_out=kept_out, known=checked)
    reader = replace(reader, identities=partial(np.take, first_pass[kept]), stream=stream)
    return replace(source, labels=stream.labels, read=reader), held


def _every_image(stream: Stream) -> tuple[frozenset[int], bool]:
    """The identities in a pass with another seed, and whether that was read to its end."""
    batches, loader = stream.batches, stream.batches.iterable
    if type(loader) is DataLoader and loader.batch_sampler is not None:
        # Its sampler and drop_last leave images out of a pass, but change none.
        is_iterable = isinstance(loader.dataset, IterableDataset)
        unsampled = DataLoader(
            loader.dataset,
            loader.batch_size or 1,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers if is_iterable or loader.worker_init_fn else 0,
            worker_init_fn=loader.worker_init_fn,
        )
        batches = batches._replace(iterable=unsampled)
    most = None if _has_length(batches.iterable) else stream.most
    images = islice(batches.one_pass(seed=1), most)
    return frozenset(identity(image) for image, _ in images), most is None


def _cannot_hold_out(name: str) -> InputError:
    return InputError(
        f"Each pass over {name} gives other images, as happens when it augments them, so those "
        "for validation cannot be kept out of training. Give validation data of its own, as in "
        'data={"train": ..., "val": ...}, or give a Dataset.'
    )


def _key(label: Any) -> Any:
    return nfc_text(label).strip() if isinstance(label, (str, bytes)) else label


def _numbers(labels: list[Any], source: Source) -> dict[Any, int]:
    """The class number for each label of the first pass, and for others of the same classes."""
    start = 0 if isinstance(labels[0], (str, bytes)) else int(labels[0]) - int(source.labels[0])
    numbers: dict[Any, int] = {name: i for i, name in enumerate(source.classes)}
    numbers.update({start + i: i for i in range(len(source.classes))})
    numbers.update(zip(map(_key, labels), source.labels.tolist(), strict=True))
    return numbers


def _has_length(iterable: Iterable[Any]) -> bool:
    try:
        return isinstance(iterable, Sized) and len(iterable) >= 0
    except TypeError:  # A DataLoader has a __len__ even if its data set has none.
        return False


def _first_pass(batches: Batches, most: int | None) -> Iterator[Example]:
    """The first `most` examples, or all of them if they turn out to be sorted by class."""
    examples = batches.one_pass()
    labels: list[Any] = []
    peaks = []
    for image, label in islice(examples, most):
        if most is None and len(labels) >= MOST_EXAMPLES and not _has_length(batches.iterable):
            raise InputError(
                f"There is no end to {batches.name} after {MOST_EXAMPLES:,} images. Give it a "
                "__len__, or set a limit, which in training is the length of an epoch."
            )
        if isinstance(image, Image.Image) and PEAK in image.info:
            peaks.append(image.info[PEAK])
        labels.append(label)
        yield image, label
    if peaks:
        check_peak(batches.name, max(peaks))
    if most is None or len(labels) < most or batches.options.guess or not _seem_sorted(labels):
        return
    ahead = list(islice(examples, max(_LOOK_AHEAD - most, 0)))  # A few may be sorted by chance.
    if not _seem_sorted([*labels, *(label for _, label in ahead)]):
        return
    classes = set(labels)
    for number, (image, label) in enumerate(islice(chain(ahead, examples), MOST_EXAMPLES)):
        classes.add(label)
        if len(classes) == 1 and number >= _LARGEST_CLASS:
            return
        yield image, label


def _seem_sorted(labels: list[Any]) -> bool:
    return len(set(labels)) == 1 or is_grouped(np.array(labels))


def _spool(
    examples: Iterable[Example], name: str, classes: Sequence[str] | None, options: ReadOptions
) -> Source:
    """A source over a temporary file, to which the examples are written one after another."""
    file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the source.
    labels, records = [], []
    prepared = True
    end = 0
    for image, label in examples:
        values = np.atleast_3d(np.asarray(image))
        labels.append(label)
        records.append((end, *values.shape, is_float(values)))
        prepared = prepared and isinstance(image, np.ndarray)
        end += values.nbytes
        try:
            if end > MOST_BYTES:
                raise OSError(0, f"It is past the limit of {MOST_BYTES >> 30} GiB")
            file.write(values.tobytes())
            file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot copy {name} into {tempfile.gettempdir()}: {error.strerror}. Shuffle it "
                "and set a limit, or give a Dataset, which needs no copy."
            ) from error
    table = np.array(records, np.int64).reshape(-1, 5)  # Offset, H, W, C, and whether floats.
    floats = bool(table[:, 4].any())

    def pixels(row: int, seed: int | None = None) -> np.ndarray:
        start, *shape, is_floats = table[row].tolist()
        dtype = np.dtype(np.float32 if is_floats else np.uint8)
        data = os.pread(file.fileno(), math.prod(shape) * dtype.itemsize, start)
        values = np.frombuffer(data, dtype).reshape(shape)
        return as_floats(values) if floats else values

    def take(rows: np.ndarray) -> np.ndarray:
        return np.stack([pixels(row) for row in rows.tolist()])

    weakref.finalize(pixels, file.close)
    alike = prepared and (table[:, 1:4] == table[:1, 1:4]).all()
    reader = Reader(pixels, floats=floats, prepared=prepared)
    return labelled(name, labels, classes, options, read=reader, take=take if alike else None)
