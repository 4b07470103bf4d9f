"""The one interface behind every data format, and the ways to derive one source from another."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._errors import InputError, check_range

MAX_CLASSES = 100_000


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
        take: For arrays, the images at some positions all at once: uint8, N×H×W×C.
        named: False when the data has class numbers only, and `classes` is "0", "1", …
        split: "train", "val", "test", "held-out" (from the training data) or "all".
    """

    name: str
    labels: np.ndarray = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    read: Callable[[int], Image.Image] = field(repr=False)
    locate: Callable[[int], str] = field(default="image {}".format, repr=False)
    take: Callable[[np.ndarray], np.ndarray] | None = field(default=None, repr=False)
    named: bool = True
    split: str = "all"

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, positions: Sequence[int] | np.ndarray) -> "Source":
        """The examples at `positions`, in that order."""
        rows = np.asarray(positions, dtype=np.int64)
        return through(self, rows.__getitem__, self.labels[rows])

    def limit(self, count: int | None) -> "Source":
        """The first `count` examples, or an even spread of files that are sorted by class."""
        check_range("limit", count, at_least=1)
        if count is None or count >= len(self):
            return self
        by_class = self.take is None and np.count_nonzero(np.diff(self.labels)) < len(self.classes)
        return self.select(spread(len(self), count) if by_class else np.arange(count))


Found = dict[str, Callable[[], Source]]
"""A way to open each split of a data set, by its name."""


def through(source: Source, row: Callable[[Any], Any], labels: np.ndarray) -> Source:
    """A view whose example i is `source`'s example `row(i)`."""
    take = source.take
    return replace(
        source,
        labels=labels,
        read=lambda i: source.read(int(row(i))),
        locate=lambda i: source.locate(int(row(i))),
        take=None if take is None else lambda rows: take(row(rows)),
    )


def spread(total: int, count: int) -> np.ndarray:
    """At most `count` positions, evenly spaced below `total`."""
    count = min(count, total)
    return np.arange(count) * total // count


def numerals(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def labelled(name: str, labels: Any, classes: Sequence[str] | None, **reading: Any) -> Source:
    """A source whose labels have been checked. `reading` holds its other fields."""
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(
            f"The labels of {name} must be one class number for each image, "
            f"but have the shape {labels.shape}."
        )
    if len(labels) == 0:
        raise InputError(f"{name} is empty: it holds no images.")
    whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()
    if labels.dtype.kind not in "iub" and not whole:
        raise InputError(f"The labels of {name} must be whole numbers, but are {labels.dtype}.")
    low, high = int(labels.min()), int(labels.max())
    count = MAX_CLASSES if classes is None else len(classes)
    if low < 0 or high >= count:
        raise InputError(
            f"The labels of {name} must be from 0 to {count - 1}, but run from {low} to {high}."
        )
    return Source(
        name=name,
        labels=labels.astype(np.int32, copy=False),
        classes=numerals(high + 1) if classes is None else tuple(map(composed, classes)),
        named=classes is not None,
        **reading,
    )


def composed(text: object) -> str:
    """Text with its accents composed, since macOS stores file names with them apart."""
    return unicodedata.normalize("NFC", str(text))


def read_lines(path: str | Path) -> list[str]:
    """The lines of a list of classes or files, less blank ones."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error
    if lines := [composed(line.strip()) for line in text.splitlines() if line.strip()]:
        return lines
    raise InputError(f"{path} is empty.")


def match_classes(source: Source, classes: Sequence[str] | int) -> Source:
    """Relabel a source for a model's outputs.

    Args:
        classes: The outputs' names, to which the source's classes are matched. With only their
            number, named classes must be as many, and keep their order.
    """
    names = numerals(classes) if isinstance(classes, int) else tuple(map(composed, classes))
    if names == source.classes:
        return source
    number = {name: i for i, name in enumerate(names)}
    used = [source.classes[i] for i in np.flatnonzero(np.bincount(source.labels))]
    missing = [name for name in used if name not in number]
    if not missing and not isinstance(classes, int):
        if len(number) < len(names):
            twice = next(name for i, name in enumerate(names) if number[name] != i)
            raise InputError(f"Classes are matched by name, but {twice!r} is listed twice.")
        table = np.array([number.get(name, -1) for name in source.classes], dtype=np.int32)
        return replace(source, labels=table[source.labels], classes=names, named=True)
    if not source.named:
        if (high := int(source.labels.max())) >= len(names):
            raise InputError(
                f"{source.name} has the label {high}, but there are only {len(names)} classes, "
                f"0 to {len(names) - 1}."
            )
        return replace(source, classes=names, named=names != numerals(len(names)))
    if names != numerals(len(names)):
        raise InputError(
            f"{source.name} has the unknown class {missing[0]!r}. "
            f"The known classes are {listed(names)}."
        )
    if len(source.classes) != len(names):
        raise InputError(
            f"{source.name} has {len(source.classes)} classes ({listed(source.classes)}), but "
            f"must be matched to {len(names)} that have no names. For a model's outputs, "
            "give their names with --classes."
        )
    return source


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (", …" if len(names) > 10 else "")
