"""The one interface behind every data format, and the ways to derive one source from another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..errors import InputError, check_range
from ..words import counted, some_of
from ._reader import Reader
from .labels import nfc_text, numerals, read_labels
from .limit import evenly_spaced, limited_rows
from .options import ReadOptions, read_flag


@dataclass(frozen=True, eq=False, kw_only=True)
class Source:
    """Labelled images that can be read in any order, from any thread.

    A format of your own needs only `name`, `labels`, `classes` and `read`.

    Attributes:
        name: What messages and reports call it.
        labels: The class number of each image.
        classes: The name of each class.
        read: Image i, in Pillow's mode "L" or "RGB".
        locate: The file or record that holds image i, for messages and lists of files.
        take: For arrays, the images at some positions all at once, N×H×W×C: uint8, or float32
            in [0, 1], which `read` rounds.
        named: False when the data has class numbers only, and `classes` is "0", "1", …, or
            "1", "2", … where those count from 1.
        split: "train", "val", "test", "held-out" (from the training data), "all", or the name of
            a split that was chosen for testing.
        warnings: What a user should know before trusting a figure from these images.
        least_label: If the stored labels are numbers that might count from 1, because none is 0,
            the least of them. Otherwise 0.
    """

    name: str
    labels: np.ndarray = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    read: Callable[[int], Image.Image] = field(repr=False)
    locate: Callable[[int], str] = field(default="image {}".format, repr=False)
    take: Callable[[np.ndarray], np.ndarray] | None = field(default=None, repr=False)
    named: bool = True
    split: str = "all"
    warnings: tuple[str, ...] = field(default=(), repr=False)
    least_label: int = field(default=0, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, positions: Sequence[int] | np.ndarray) -> "Source":
        """The examples at `positions`, in that order."""
        rows = np.asarray(positions, dtype=np.int64)
        return view_of(self, rows.__getitem__, self.labels[rows])

    def limit(self, count: int | None) -> "Source":
        """The first `count` examples if they are shuffled, and else an even spread by class."""
        check_range("limit", count, at_least=1)
        if count is None or count >= len(self):
            return self
        has_one_class = np.ptp(self.labels) == 0
        if self.take is None and has_one_class:  # Files are sorted by their names.
            return self.select(evenly_spaced(len(self), count))
        return self.select(limited_rows(self.labels, count))


class Splits(NamedTuple):
    """A data set for training. The splits share one list of classes.

    Attributes:
        whole: The training split as it is stored, with nothing held out and no limit.
    """

    train: Source
    val: Source
    test: Source | None
    classes: tuple[str, ...]
    whole: Source


Openers = dict[str, Callable[[], Source]]
"""A way to open each split of a data set, by its name."""


def view_of(source: Source, row: Callable[[Any], Any], labels: np.ndarray) -> Source:
    """A view whose example i is `source`'s example `row(i)`."""
    read, take = source.read, source.take
    return replace(
        source,
        labels=labels,
        read=read.through(row) if isinstance(read, Reader) else lambda i: read(int(row(i))),
        locate=lambda i: source.locate(int(row(i))),
        take=None if take is None else lambda rows: take(row(rows)),
    )


def reader_of(source: Source) -> Reader:
    """A source's reader. Of a user's function we know only that threads may call it."""
    read = source.read
    return read if isinstance(read, Reader) else Reader(lambda i, _: read(i), forks=False)


def sample_of(source: Source) -> Source:
    """Images that can be read by position: the source's own, or the first ones of a stream."""
    stream = reader_of(source).stream
    return source if stream is None else stream.sample


def dtype_of(sources: Sequence[Source]) -> torch.dtype:
    """Of batches from these sources: uint8, unless one has floats."""

    def has_floats(source: Source) -> bool:
        if source.take is None:
            return reader_of(source).floats
        return source.take(np.zeros(1, np.int64)).dtype.kind == "f"

    return torch.float32 if any(map(has_floats, sources)) else torch.uint8


def where(source: Source, row: int) -> str:
    """An image's place, for a message."""
    return f"{source.locate(row)} of {source.name}"


def with_warnings(source: Source, *warnings: str) -> Source:
    """The source with these warnings added, each once."""
    if not warnings:
        return source
    return replace(source, warnings=tuple(dict.fromkeys((*source.warnings, *warnings))))


def labelled(
    name: str, labels: Any, classes: Sequence[str] | None, options: ReadOptions, **reading: Any
) -> Source:
    """A source whose labels have been checked. `reading` holds its other fields."""
    numbers, names, named, least = read_labels(name, labels, classes, options)
    return Source(
        name=name, labels=numbers, classes=names, named=named, least_label=least, **reading
    )


def relabelled(source: Source, table: np.ndarray, **fields: Any) -> Source:
    """The source with `table[i]` in place of the label i. The table has −1 for no class."""
    reader = reader_of(source)
    if reader.stream is not None:
        fields["read"] = replace(reader, stream=reader.stream.relabelled(table))
    return replace(source, labels=table.astype(np.int32)[source.labels], **fields)


def counted_from_one(source: Source) -> Source:
    """Labels from 1 to N as N classes. Their names, "1" to "N", keep the stored numbers."""
    if source.least_label != 1 or source.classes[0] != "0":
        return source
    return relabelled(source, np.arange(len(source.classes)) - 1, classes=source.classes[1:])


def stored_numbers(source: Source) -> np.ndarray:
    """The stored number of each class of a source that has no names."""
    first = int(source.classes[0]) if source.least_label else 0
    return first + np.arange(len(source.classes))


def only_file(paths: list[Path]) -> Path:
    """The file of a format that has one for each split."""
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} are both candidates. Name one file.")
    return paths[0]


def read_lines(path: str | Path) -> list[str]:
    """The lines of a list of classes or files, less blank ones."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error
    if lines := [nfc_text(line.strip()) for line in text.splitlines() if line.strip()]:
        return lines
    raise InputError(f"{path} is empty.")


def match_classes(source: Source, classes: Sequence[str] | int) -> Source:
    """Relabel a source for a model's outputs.

    Args:
        classes: The outputs' names, to which the source's classes are matched. With only their
            number, named classes must be as many, and keep their order. Numbers from 1 to N
            become the outputs 0 to N − 1 if there are just N.
    """
    names = numerals(classes) if isinstance(classes, int) else tuple(map(nfc_text, classes))
    if names == source.classes:
        return source
    number = {name: i for i, name in enumerate(names)}
    used = [source.classes[i] for i in np.flatnonzero(np.bincount(source.labels))]
    if source.least_label == 1:  # A limit may have left out the label that tells how they count.
        used.append(source.classes[-1])
    missing = [name for name in used if name not in number]
    if not missing and not isinstance(classes, int):
        if len(number) < len(names):
            twice = next(name for i, name in enumerate(names) if number[name] != i)
            raise InputError(f"Classes are matched by name, but {twice!r} is listed twice.")
        table = np.array([number.get(name, -1) for name in source.classes])
        return relabelled(source, table, classes=names, named=True, least_label=0)
    if not source.named:
        return _matched_by_number(source, names)
    if names != numerals(len(names)):
        raise InputError(
            f"{source.name} has the unknown class {missing[0]!r}. "
            f"The known classes are {some_of(names)}."
        )
    if len(source.classes) != len(names):
        raise InputError(
            f"{source.name} has {counted(len(source.classes), 'class')} "
            f"({some_of(source.classes)}), but must be matched to {len(names)} with no names. For "
            "a model's outputs, give their names with --classes."
        )
    return source


def _matched_by_number(source: Source, names: tuple[str, ...]) -> Source:
    table = stored_numbers(source)
    if source.least_label == 1 and table[-1] == len(names):
        table = table - 1
    high = int(table[source.labels.max()])
    if high >= len(names):
        may_fit = source.least_label and high == len(names)
        raise InputError(
            f"{source.name} has the label {high}, but there are only {len(names)} classes, "
            f"0 to {len(names) - 1}."
            + (
                f" If its labels count from 1, give {read_flag('first_label', 1)}."
                if may_fit
                else ""
            )
        )
    named = names != numerals(len(names))
    return relabelled(source, table, classes=names, named=named, least_label=0)
