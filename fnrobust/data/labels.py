"""Labels as people store them: numbers, names or one-hot rows."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import OTHER_TASKS, InputError
from ..words import counted
from .options import Ambiguous, ReadOptions, read_flag

MAX_CLASSES = 100_000


class NoLabels(InputError):
    """A split whose labels are withheld. The other splits can be used without it."""


class Labels(NamedTuple):
    """Class numbers and the classes, as the fields of `Source` have them."""

    numbers: np.ndarray
    classes: tuple[str, ...]
    named: bool
    least_label: int


def read_labels(
    name: str, given: Any, classes: Sequence[str] | None, options: ReadOptions
) -> Labels:
    """Check the labels of the data called `name`. Names become classes in sorted order."""
    labels, one_hot_width = _one_for_each_image(name, as_array(given))
    names = None if classes is None else tuple(map(nfc_text, classes))
    were_numbers = one_hot_width == 0
    if labels.dtype.kind in "OSUT":
        labels, names, were_numbers = _from_text(name, labels, names, options)
    _check_whole(name, labels)

    low, high = int(labels.min()), int(labels.max())
    if low == high == -1:
        raise NoLabels(f"The labels of {name} are withheld: all are −1.")
    first = _first_label(low, high, names, options) if were_numbers else 0
    start = first or 0
    most = MAX_CLASSES if names is None else len(names)
    if low < start or high >= start + most:
        raise InputError(
            f"The labels of {name} must be from {start} to {start + most - 1}, but run from {low} "
            f"to {high}."
        )
    labels = labels.astype(np.int32, copy=False)
    return Labels(
        labels - start if start else labels,
        names or numerals(max(high + 1 - start, one_hot_width)),
        named=bool(names),
        least_label=low if first is None else 0,
    )


def _one_for_each_image(name: str, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """The labels along one axis, and the width of their rows if those were one-hot, or else 0."""
    one_hot_width = 0
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and is_one_hot(labels):
        one_hot_width = labels.shape[1]
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(
            f"The labels of {name} must be a class number, a name or a one-hot row for each "
            f"image, but have the shape {labels.shape}."
            + (" Not every row is a single 1 among zeros." if labels.ndim == 2 else "")
            + f" {OTHER_TASKS}"
        )
    if len(labels) == 0:
        raise InputError(f"{name} is empty: it holds no images.")
    return labels, one_hot_width


def _check_whole(name: str, labels: np.ndarray) -> None:
    if labels.dtype.kind not in "iubf":
        raise InputError(f"The labels of {name} must be whole numbers, but are {labels.dtype}.")
    if labels.dtype.kind == "f":
        odd = labels[~np.isfinite(labels) | (labels != np.rint(labels))]
        if len(odd):
            raise InputError(
                f"The labels of {name} must be whole numbers, but one is {odd[0]}. {OTHER_TASKS}"
            )


def _first_label(
    low: int, high: int, names: Sequence[str] | None, options: ReadOptions
) -> int | None:
    """The number of the first class, or None if the labels alone cannot tell."""
    if "first_label" in options.given:
        return options.given["first_label"]
    if low <= 0 or options.guess:
        return 0
    if "first_label" in options.inherited:
        return options.inherited["first_label"]
    if names is None:
        return None
    return 1 if (low, high) == (1, len(names)) else 0


def is_one_hot(labels: np.ndarray) -> bool:
    """Whether the last axis holds a single 1 among zeros, everywhere."""
    if labels.dtype.kind not in "iubf":
        return False
    return bool((np.count_nonzero(labels, axis=-1) == 1).all() and (labels.sum(-1) == 1).all())


def as_array(values: Any) -> np.ndarray:
    """An array or a tensor as an array, with no copy where that is possible."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def numerals(count: int) -> tuple[str, ...]:
    """The names of classes that have none: "0", "1", and so on."""
    return tuple(map(str, range(count)))


def nfc_text(text: object) -> str:
    """Text with its accents composed, since macOS stores file names with them apart."""
    plain = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return unicodedata.normalize("NFC", plain)


def spelt_as(labels: Sequence[str], classes: Sequence[str]) -> tuple[str, ...]:
    """A published model's labels, each replaced by the class that names it and no other.

    A label such as "tabby, tabby cat" is named by the whole or by a part, in any letter case and
    with underscores for spaces. A label that comes twice gets its position the second time.
    """

    def plain(text: str) -> str:
        return nfc_text(text).casefold().replace("_", " ").strip()

    by_part: dict[str, set[int]] = {}
    by_whole: dict[str, set[int]] = {}
    names: list[str] = []
    seen: set[str] = set()
    for i, label in enumerate(labels):
        names.append(f"{label} ({i})" if label in seen else label)
        seen.add(label)
        by_whole.setdefault(plain(label), set()).add(i)
        for part in label.split(","):
            by_part.setdefault(plain(part), set()).add(i)
    for name in classes:
        found = by_whole.get(plain(name), by_part.get(plain(name), set()))
        if len(found) == 1:
            names[min(found)] = name
    return tuple(names)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _from_text(
    name: str, labels: np.ndarray, names: tuple[str, ...] | None, options: ReadOptions
) -> tuple[np.ndarray, tuple[str, ...] | None, bool]:
    """The class numbers, the classes' names, and whether the texts were themselves numbers."""
    values = labels.tolist()
    texts = {value: nfc_text(value).strip() for value in set(values)}
    missing = sum(_is_missing(value) or not texts[value] for value in values)
    if missing:
        raise InputError(f"{name} has {counted(missing, 'image')} with no label.")
    numbers = {value: _number(text) for value, text in texts.items()}
    words = {texts[value] for value, number in numbers.items() if number is None}
    are_names = options.get("label_names") or set(texts.values()) <= set(names or ())
    if not (words or are_names):
        return np.array([numbers[value] for value in values]), names, True
    has_one_stray_word = len(words) == 1 and len(numbers) > 2
    if has_one_stray_word and not (names or are_names or options.guess):
        raise Ambiguous(
            f"The labels of {name} are numbers, apart from {words.pop()!r}. If that is a mistake, "
            f"mend it. If it is a class, give {read_flag('label_names', True)}."
        )
    names = names or tuple(sorted(set(texts.values())))
    if len(names) > MAX_CLASSES:
        raise InputError(f"{name} has {len(names):,} classes, past the limit of {MAX_CLASSES:,}.")
    number = {text: i for i, text in enumerate(names)}
    if unknown := sorted(set(texts.values()) - set(names)):
        raise InputError(f"{name} has the label {unknown[0]!r}, which is not among its classes.")
    return np.array([number[texts[value]] for value in values]), names, False
