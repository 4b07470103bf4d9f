"""Iterables of batches, which have no random access: copied to disk, or read anew in each epoch."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from .._support.errors import InputError
from ._examples import Example, Generators, examples_in
from ._labels import composed
from ._reader import Pixels, Reader, as_floats, identity, is_float
from ._source import Source, labelled, noted, reader_of

MOST_EXAMPLES = 2_000_000
"""An iterable of unknown length that goes on past this is taken to be endless."""

MOST_BYTES = 2**35

_SAMPLE = 512
_END = object()


@dataclass(frozen=True, eq=False)
class Stream:
    """An iterable that training reads again in each epoch.

    Attributes:
        sample: Its first examples, from which sizes and statistics are taken.
        labels: Those of its source, which can be changed only by changing the iterable.
        classes: The classes that it gives its labels in.
        held_out: The identities of the images that are kept out of training.
    """

    iterable: Iterable[Any]
    name: str
    sample: Source
    labels: np.ndarray
    classes: tuple[str, ...]
    held_out: frozenset[int] = frozenset()

    def endless(self, seed: int) -> Iterator[tuple[Pixels, int]]:
        """Images and class numbers, from one pass after another."""
        numbers: dict[Any, int] = {name: i for i, name in enumerate(self.classes)}
        numbers.update({i: i for i in range(len(self.classes))})
        for turn in count():
            is_empty = True
            for image, label in one_pass(self.iterable, self.name, seed + turn):
                if self.held_out and identity(image) in self.held_out:
                    continue
                key = composed(label).strip() if isinstance(label, (str, bytes)) else label
                if key not in numbers:
                    raise InputError(
                        f"The label {label!r} is not among the {len(self.classes)} classes that "
                        f"{self.name} had in its first pass."
                    )
                is_empty = False
                yield image, numbers[key]
            if is_empty:
                raise InputError(f"A new pass over {self.name} gave no images to train on.")


def one_pass(iterable: Iterable[Any], name: str, seed: int = 0) -> Iterator[Example]:
    """The examples, with the global generators in a state of their own that `seed` decides."""
    generators = Generators(seed)
    with generators.in_use():
        items = iter(iterable)
    while True:
        with generators.in_use():
            item = next(items, _END)
        if item is _END:
            return
        yield from examples_in(item, name)


def spooled(
    iterable: Iterable[Any], name: str, classes: Sequence[str] | None, most: int | None
) -> Source:
    """One pass, kept in a temporary file."""
    return _spool(_first_pass(iterable, name, most), name, classes)


def streamed(
    iterable: Iterable[Any], name: str, classes: Sequence[str] | None, most: int | None
) -> Source:
    """A source for `Loader` alone. One pass finds its length and classes, and keeps no images."""
    labels, known = [], []
    for image, label in _first_pass(iterable, name, most):
        labels.append(label)
        known.append(identity(image))
    source = labelled(name, labels, classes, read=None)
    again = islice(one_pass(iterable, name), min(len(source), _SAMPLE))
    if (first := next(again, None)) is None:
        raise InputError(f"A second pass over {name} gave nothing. Give it as iter(data).")
    sample = _spool(((image, 0) for part in ([first], again) for image, _ in part), name, None)
    read = reader_of(sample).pixels
    repeatable = [identity(read(i, None)) for i in range(len(sample))] == known[: len(sample)]

    def pixels(row: int, seed: int | None) -> Pixels:
        raise InputError("it is an iterable, which can only be read in order, by a Loader")

    reader = replace(
        reader_of(sample),
        pixels=pixels,
        identities=partial(np.take, np.array(known, np.uint64)),
        repeatable=repeatable,
        stream=Stream(iterable, name, sample, source.labels, source.classes),
    )
    source = replace(source, read=reader)
    if repeatable:
        return source
    return noted(
        source,
        f"The batches of {name} depend on a generator or a state of its own, so they cannot be "
        "repeated, and a resumed run will not see the same ones.",
    )


def hold_out_of_stream(source: Source, rows: np.ndarray) -> tuple[Source, Source]:
    """Copy the examples at some rows of a pass, and skip the same images in later passes."""
    reader, wanted = reader_of(source), set(rows.tolist())
    stream = reader.stream
    assert stream is not None and reader.identities is not None
    examples = islice(one_pass(stream.iterable, stream.name), max(wanted) + 1)
    chosen = (example for row, example in enumerate(examples) if row in wanted)
    held = _spool(chosen, stream.name, source.classes if source.named else None)
    held = replace(held, classes=source.classes, warnings=())
    kept_out = [identity(reader_of(held).pixels(i, None)) for i in range(len(held))]
    known = reader.identities(np.arange(len(source)))
    kept = ~np.isin(known, np.array(kept_out, np.uint64))
    stream = replace(stream, labels=source.labels[kept], held_out=frozenset(kept_out))
    reader = replace(reader, identities=partial(np.take, known[kept]), stream=stream)
    return replace(source, labels=stream.labels, read=reader), noted(
        held,
        f"The validation images are kept out of {stream.name} by their pixels. If it alters "
        "images at random, they are trained on too, and the validation's figures are too high. "
        "Then give validation data of its own.",
    )


def _first_pass(iterable: Iterable[Any], name: str, most: int | None) -> Iterator[Example]:
    try:
        ends = most is not None or (isinstance(iterable, Sized) and len(iterable) >= 0)
    except TypeError:  # A DataLoader has a __len__ even if its data set has none.
        ends = False
    for number, example in enumerate(islice(one_pass(iterable, name), most)):
        if number >= MOST_EXAMPLES and not ends:
            raise InputError(
                f"There is no end to {name} after {MOST_EXAMPLES:,} images. Give it a __len__, or "
                "set a limit, which in training is the length of an epoch."
            )
        yield example


def _spool(examples: Iterable[Example], name: str, classes: Sequence[str] | None) -> Source:
    file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the source.
    labels, records, prepared, end = [], [], True, 0
    for image, label in examples:
        values = np.atleast_3d(np.asarray(image))
        labels.append(label)
        records.append((end, *values.shape, is_float(values)))
        prepared, end = prepared and isinstance(image, np.ndarray), end + values.nbytes
        try:
            if end > MOST_BYTES:
                raise OSError(0, f"It is past the limit of {MOST_BYTES >> 30} GiB")
            file.write(values.tobytes())
            file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot copy {name} into {tempfile.gettempdir()}: {error.strerror}. Set a limit, "
                "or give a Dataset, which needs no copy."
            ) from error
    table = np.array(records, np.int64).reshape(-1, 5)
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
    return labelled(name, labels, classes, read=reader, take=take if alike else None)
