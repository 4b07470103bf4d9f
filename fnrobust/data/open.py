"""From what a user calls their data to its training, validation and test splits."""

import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, check_range
from ..words import some_of
from ._decode import check_depth
from ._identity import identities
from ._listed import listed_rows
from .held_out import split_off
from .labels import NoLabels
from .limit import evenly_spaced
from .options import Read, ReadOptions, read_options
from .source import (
    Openers,
    Source,
    Splits,
    counted_from_one,
    match_classes,
    reader_of,
    with_warnings,
)
from .splits import find_splits

log = logging.getLogger("fnrobust")


def open_source(source: Any, split: str = "train", *, read: Read = None) -> Source:
    """One split as it is stored: "train", "val" or "test". Data with no splits is taken whole.

    `source` and `read` are anything that `open_data` takes.
    """
    found = find_splits(source, read_options(read))
    return log_warnings(_numbered_as_in_training(_one_split(source, found, split), found))


def open_data(
    source: Any,
    *,
    val: Any = None,
    val_size: int | None = None,
    limit: int | None = None,
    stratified: bool = True,
    hold_out: bool = False,
    read: Read = None,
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
        read: How to read data that could be read in two ways, such as `{"label": "true_label"}`.
            The keys are `image`, `label`, `first_label`, `label_names`, `pixel_max` and `shape`.
            `train_split`, `val_split` and `test_split` choose a split by its name.
    """
    check_range("val_size", val_size, at_least=1)
    check_range("limit", limit, at_least=1)
    options = read_options(read)
    if "val" in options.split_names() and (val is not None or hold_out):
        other = "hold_out" if val is None else "val"
        raise InputError(f"val_split and {other} each choose the validation images. Give one.")
    found = find_splits(source, options, most=limit, stream=True)
    if "train" not in found and "all" not in found:
        raise InputError(f"{_name(source)} has no training split, only: {', '.join(found)}.")
    train = _opened(found, "all" if "all" in found else "train")
    left_out: list[str] = []
    held = None
    if val is not None:
        own = options.for_related_data() if _is_path(val) else options.without_split_names()
        held = _one_split(val, find_splits(val, own, most=val_size), "val")
    elif not hold_out:
        held = _first_labelled(found, ["val"], left_out)
    test = _first_labelled(found, ["test", "val"] if hold_out else ["test"], left_out)
    if options.split_names():
        _check_apart(train, held, test)
    if not any(_has_label_zero(each) for each in (held, test) if each is not None):
        train = counted_from_one(train)
    whole, classes = train, train.classes

    train = with_warnings(_checked_for_training(train), *left_out)
    if held is None:
        train, held = split_off(train, val_size, stratified=stratified)
    else:
        held = match_classes(limited(held, val_size, options), classes)
    test = None if test is None else match_classes(test, classes)
    train = limited(train, limit, options)
    log_warnings(with_warnings(train, *held.warnings))
    return Splits(train, held, test, classes, whole)


def open_test(
    source: Any,
    *,
    limit: int | None = None,
    files: str | Path | None = None,
    classes: Sequence[str] | int | None = None,
    held_out: bool = False,
    val_size: int | None = None,
    stratified: bool = True,
    read: Read = None,
) -> Source:
    """Open data for evaluation: its test split, or else its validation split, or else all of it.

    `source` is anything that `open_data` takes. The result's `split` says which split it is.

    Args:
        limit: Take only this many examples, chosen by `Source.limit`.
        files: A text file that lists the images to take, one on each line, in their order.
        classes: The names of a model's outputs, or their number; see `match_classes`.
        held_out: The model was trained on this source. Where it has nothing but training data,
            take only the part that `open_data` held out with this `val_size` and `stratified`.
        read: As for `open_data`.
    """
    check_range("limit", limit, at_least=1)
    options = read_options(read)
    found = find_splits(source, options, most=None if held_out else limit)
    data = split_to_test(found)
    is_unsplit = "all" in found
    fell_back_on_training = (
        not is_unsplit and data.split == "train" and "test" not in options.split_names()
    )
    # A caller's own labels may lack class 0 on purpose, and a model's outputs can tell better.
    is_callers_own = is_unsplit and not _is_path(source)
    if held_out or (classes is None and not is_callers_own):
        data = _numbered_as_in_training(data, found)
    if held_out and (is_unsplit or fell_back_on_training):
        _, data = split_off(data, val_size, stratified=stratified)
    elif fell_back_on_training:
        log.warning("%s has only a training split, so that is evaluated.", _name(source))
    if files is not None:
        data = data.select(listed_rows(data, Path(files)))
    data = log_warnings(data.limit(limit))
    return data if classes is None else match_classes(data, classes)


def split_to_test(found: Openers) -> Source:
    """The test split, or else the validation split, or else all that there is."""
    left_out: list[str] = []
    source = _first_labelled(found, ["test", "val", "all", "train"], left_out)
    if source is None:
        raise NoLabels(" ".join(left_out))
    return with_warnings(source, *left_out)


def every_split(source: Any, read: Read = None) -> dict[str, Source]:
    """Each split that has labels, with its classes numbered as training would number them."""
    found = find_splits(source, read_options(read))
    left_out: list[str] = []
    opened = {name: _first_labelled(found, [name], left_out) for name in found}
    splits = {name: each for name, each in opened.items() if each is not None}
    if not splits:
        raise NoLabels(" ".join(left_out))
    for note in left_out:
        log.warning("%s", note)
    if all(each.least_label for each in splits.values()):
        return {name: counted_from_one(each) for name, each in splits.items()}
    return splits


def _one_split(source: Any, found: Openers, split: str) -> Source:
    if "all" not in found and split not in found:
        raise InputError(f"{_name(source)} has no {split} split, only: {', '.join(found)}.")
    return _opened(found, "all" if "all" in found else split)


def _first_labelled(found: Openers, splits: list[str], left_out: list[str]) -> Source | None:
    """The first of these splits that is there and has labels. Others are noted in `left_out`."""
    for split in splits:
        if split not in found:
            continue
        try:
            return _opened(found, split)
        except NoLabels as error:
            left_out.append(
                str(error) if len(found) == 1 else f"Left out the {split} split. {error}"
            )
    return None


def _opened(found: Openers, split: str) -> Source:
    source = found[split]()
    is_encoded = source.take is None and reader_of(source).stamps is not None
    if is_encoded:
        check_depth(source)
    return source


def _has_label_zero(source: Source) -> bool:
    """Whether its labels are numbers that are known to count from 0."""
    return not source.named and source.least_label == 0


def _check_apart(train: Source, val: Source | None, test: Source | None) -> None:
    for purpose, other in (("validation", val), ("testing", test)):
        if other is None or other.name != train.name or len(other) != len(train):
            continue
        ends = [0, len(train) - 1]
        if np.array_equal(identities(other.select(ends)), identities(train.select(ends))):
            raise InputError(f"One split of {train.name} is chosen for training and {purpose}.")


def _numbered_as_in_training(source: Source, found: Openers) -> Source:
    """With no empty class 0, if the labels of the training split count from 1."""
    if not source.least_label or "train" not in found or source.split == "train":
        return counted_from_one(source)
    train = _first_labelled(found, ["train"], [])
    if train is None or train.least_label != 1:
        return source
    return match_classes(source, counted_from_one(train).classes)


def _checked_for_training(train: Source) -> Source:
    """Refuse data of one class, and warn of classes with no image."""
    counts = np.bincount(train.labels, minlength=len(train.classes))
    if np.count_nonzero(counts) == 1:
        raise InputError(
            f"Training needs at least two classes, but {train.name} has only one class, "
            f"{train.classes[train.labels[0]]!r}."
        )
    if counts.all():
        return train
    empty = some_of([train.classes[i] for i in np.flatnonzero(counts == 0)])
    return with_warnings(train, f"These classes of {train.name} have no training images: {empty}.")


def limited(source: Source, count: int | None, options: ReadOptions) -> Source:
    """`Source.limit`, or for a run that was stored without `read` the examples that it had."""
    if not options.guess or count is None or count >= len(source):
        return source.limit(count)
    is_sorted = np.count_nonzero(np.diff(source.labels)) < len(source.classes)
    if source.take is None and is_sorted:
        return source.select(evenly_spaced(len(source), count))
    return source.select(np.arange(count))


def _is_path(source: Any) -> bool:
    return isinstance(source, (str, PathLike))


def log_warnings(source: Source) -> Source:
    """The source, once its warnings have been logged."""
    for warning in source.warnings:
        log.warning("%s", warning)
    return source


def _name(source: Any) -> str:
    return str(source) if _is_path(source) else "The data"
