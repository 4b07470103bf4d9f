"""From what a user calls their data to its training, validation and test splits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch

from .. import random
from .._errors import InputError, check_range
from ._layout import find_splits
from ._order import shuffled
from ._source import Source, composed, match_classes, read_lines, through

log = logging.getLogger("fnrobust")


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


def open_source(source: str | Path, split: str = "train") -> Source:
    """One split as it is stored: "train", "val" or "test". Data with no splits is taken whole."""
    found = find_splits(source)
    if "all" in found:
        return found["all"]()
    if split not in found:
        raise InputError(f"{source} has no {split} split, only: {', '.join(found)}.")
    return replace(found[split](), split=split)


def open_data(
    source: str | Path,
    *,
    val: str | Path | None = None,
    val_size: int | None = None,
    limit: int | None = None,
) -> Splits:
    """Open a name, a folder or a file for training. Validation never uses the test split.

    Args:
        val: Another source to validate on.
        val_size: Validation examples. Data with no validation split has that many held out of
            training, the same ones in every run. By default a tenth, up to 1,000 or 5 a class.
        limit: Train on only this many examples, chosen by `Source.limit`.
    """
    check_range("val_size", val_size, at_least=1)
    found = find_splits(source)
    if "train" not in found and "all" not in found:
        raise InputError(f"{source} has no training split, only: {', '.join(found)}.")
    train = found["all"]() if "all" in found else replace(found["train"](), split="train")
    if train.labels.min() == train.labels.max():
        raise InputError(
            f"Training needs at least two classes, but {train.name} has only one class, "
            f"{train.classes[train.labels[0]]!r}."
        )
    whole, classes = train, train.classes
    if val is not None:
        held = match_classes(open_source(val, "val").limit(val_size), classes)
    elif "val" in found:
        held = match_classes(replace(found["val"](), split="val").limit(val_size), classes)
    else:
        train, held = _hold_out(train, val_size)
    test = None
    if "test" in found:
        test = match_classes(replace(found["test"](), split="test"), classes)
    return Splits(train.limit(limit), held, test, classes, whole)


def open_test(
    source: str | Path,
    *,
    limit: int | None = None,
    files: str | Path | None = None,
    classes: Sequence[str] | int | None = None,
    held_out: bool = False,
    val_size: int | None = None,
) -> Source:
    """Open data for evaluation: its test split, or else its validation split, or else all of it.

    The result's `split` says which it is.

    Args:
        limit: Take only this many examples, chosen by `Source.limit`.
        files: A text file that lists the images to take, one on each line, in their order.
        classes: The names of a model's outputs, or their number; see `match_classes`.
        held_out: The model was trained on this source. Where it has nothing but training data,
            take only the part that `open_data` held out with this `val_size`.
    """
    found = find_splits(source)
    split = next(name for name in ("test", "val", "all", "train") if name in found)
    data = replace(found[split](), split=split)
    if held_out and split in ("all", "train"):
        data = _hold_out(data, val_size)[1]
    elif split == "train":
        log.warning("%s has only a training split, so that is evaluated.", source)
    if files is not None:
        data = data.select(_listed_rows(data, Path(files)))
    data = data.limit(limit)
    return data if classes is None else match_classes(data, classes)


def _hold_out(source: Source, count: int | None) -> tuple[Source, Source]:
    if count is None:
        count = max(min(len(source) // 10, max(1000, 5 * len(source.classes))), 1)
    if count >= len(source):
        raise InputError(
            f"Cannot hold out {count} of the {len(source)} images of {source.name} for "
            "validation. Lower val_size."
        )
    rows = shuffled(random.key(0), torch.arange(count), len(source)).numpy()
    # Kept example i lies beyond as many held-out ones as have at most i kept before them.
    kept_before = np.sort(rows) - np.arange(count)
    rest = through(
        source,
        lambda i: i + np.searchsorted(kept_before, i, side="right"),
        np.delete(source.labels, rows),
    )
    return replace(rest, split="train"), replace(source.select(rows), split="held-out")


def _listed_rows(source: Source, path: Path) -> list[int]:
    """Lines are matched by the end of their path, with or without the extension."""

    def parts(name: str) -> tuple[str, ...]:
        return PurePosixPath(composed(name).replace("\\", "/")).parts or ("",)

    def stem(name: str) -> str:
        return name.partition(".")[0]

    by_stem: dict[str, list[tuple[tuple[str, ...], int]]] = {}
    for row in range(len(source)):
        own = parts(source.locate(row))
        by_stem.setdefault(stem(own[-1]), []).append((own, row))
    rows: dict[int, None] = {}
    for line in read_lines(path):
        wanted = parts(line)
        near = [
            (own, row)
            for own, row in by_stem.get(stem(wanted[-1]), [])
            if all(a == b for a, b in zip(own[-2::-1], wanted[-2::-1], strict=False))
        ]
        same = [row for own, row in near if own[-1] == wanted[-1]] or [
            row
            for own, row in near
            if PurePosixPath(own[-1]).stem == PurePosixPath(wanted[-1]).stem
        ]
        if len(same) != 1:
            problem = f"matches {len(same)} images of" if same else "is not in"
            raise InputError(f"{line!r}, listed in {path}, {problem} {source.name}.")
        if same[0] in rows:
            raise InputError(f"{line!r} is listed twice in {path}.")
        rows[same[0]] = None
    return list(rows)
