"""From what a user calls their data to its training, validation and test splits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from .._support.errors import InputError, check_range
from . import _held_out
from ._labels import composed
from ._layout import find_splits
from ._source import Found, Source, Splits, listed, match_classes, noted, read_lines
from ._summary import darkness

log = logging.getLogger("fnrobust")


def open_source(source: Any, split: str = "train") -> Source:
    """One split as it is stored: "train", "val" or "test". Data with no splits is taken whole.

    `source` is anything that `open_data` takes.
    """
    return announced(_one_split(source, split))


def open_data(
    source: Any,
    *,
    val: Any = None,
    val_size: int | None = None,
    limit: int | None = None,
    stratified: bool = False,
    hold_out: bool = False,
) -> Splits:
    """Open data for training. Validation never uses the test split.

    Args:
        source: A name, a folder or a file; a `Source`; a pair of tensors or arrays; a torch
            `Dataset`; a `DataLoader` or another iterable of batches; or a dictionary that has one
            of these under each of "train", "val" and "test".
        val: Other data to validate on.
        val_size: Validation examples. Data with no validation split has that many held out of
            training, the same ones in every run. By default a tenth, up to 1,000 or 5 a class.
        limit: Train on only this many examples, chosen by `Source.limit`.
        stratified: Hold out the same share of each class, and not a plain random sample.
        hold_out: Hold examples out even if the data has a validation split. With no test split,
            that one then becomes the test split. `val` takes precedence.
    """
    check_range("val_size", val_size, at_least=1)
    check_range("limit", limit, at_least=1)
    found = find_splits(source, most=limit, stream=True)
    if "train" not in found and "all" not in found:
        raise InputError(f"{_name(source)} has no training split, only: {', '.join(found)}.")
    train = whole = _opened(found, "all" if "all" in found else "train")
    classes, counts = train.classes, np.bincount(train.labels, minlength=len(train.classes))
    if np.count_nonzero(counts) == 1:
        raise InputError(
            f"Training needs at least two classes, but {train.name} has only one class, "
            f"{classes[train.labels[0]]!r}."
        )
    if not counts.all() and not (train.warnings and counts[1:].all()):
        empty = listed([classes[i] for i in np.flatnonzero(counts == 0)])
        train = noted(train, f"These classes of {train.name} have no training images: {empty}.")
    tested = next((name for name in ("test", "val" * hold_out) if name in found), None)
    if val is not None:
        held = match_classes(_one_split(val, "val", val_size).limit(val_size), classes)
    elif "val" in found and not hold_out:
        held = match_classes(_opened(found, "val").limit(val_size), classes)
    else:
        train, held = _held_out.hold_out(train, val_size, stratified=stratified)
    test = None if tested is None else match_classes(_opened(found, tested), classes)
    train = train.limit(limit)
    announced(noted(train, *held.warnings))
    return Splits(train, held, test, classes, whole)


def open_test(
    source: Any,
    *,
    limit: int | None = None,
    files: str | Path | None = None,
    classes: Sequence[str] | int | None = None,
    held_out: bool = False,
    val_size: int | None = None,
    stratified: bool = False,
) -> Source:
    """Open data for evaluation: its test split, or else its validation split, or else all of it.

    `source` is anything that `open_data` takes. The result's `split` says which split it is.

    Args:
        limit: Take only this many examples, chosen by `Source.limit`.
        files: A text file that lists the images to take, one on each line, in their order.
        classes: The names of a model's outputs, or their number; see `match_classes`.
        held_out: The model was trained on this source. Where it has nothing but training data,
            take only the part that `open_data` held out with this `val_size` and `stratified`.
    """
    check_range("limit", limit, at_least=1)
    found = find_splits(source, most=None if held_out else limit)
    split = next(name for name in ("test", "val", "all", "train") if name in found)
    data = _opened(found, split)
    if held_out and split in ("all", "train"):
        data = _held_out.hold_out(data, val_size, stratified=stratified)[1]
    elif split == "train":
        log.warning("%s has only a training split, so that is evaluated.", _name(source))
    if files is not None:
        data = data.select(_listed_rows(data, Path(files)))
    data = announced(data.limit(limit))
    return data if classes is None else match_classes(data, classes)


def _one_split(source: Any, split: str, most: int | None = None) -> Source:
    found = find_splits(source, most=most)
    if "all" not in found and split not in found:
        raise InputError(f"{_name(source)} has no {split} split, only: {', '.join(found)}.")
    return _opened(found, "all" if "all" in found else split)


def _opened(found: Found, split: str) -> Source:
    source = found[split]()
    return noted(source if split == "all" else replace(source, split=split), *darkness(source))


def announced(source: Source) -> Source:
    for warning in source.warnings:
        log.warning("%s", warning)
    return source


def _name(source: Any) -> str:
    return str(source) if isinstance(source, (str, Path)) else "The data"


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
