"""Which images to evaluate on, and whether the model's run has seen them."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import data
from ..data.layout import find_splits
from ..data.open import split_to_test
from ..data.options import NO_OPTIONS, Read, ReadOptions, checked_read
from ..data.source import counted_from_one
from ..errors import InputError
from ..runs.storage.folder import CONFIG
from ..runs.storage.remote import read_file
from ..runs.storage.seen import Seen, beside, read_seen
from ..words import counted
from ._subject import Location, Saved

_TOO_HIGH = "The model was trained on these images, so the figures are too high."
_CHOSE = "that chose the best checkpoint. The figures may be a little optimistic."


class Split(NamedTuple):
    """The split of a data set that is for testing: test, else val, else all that there is.

    Attributes:
        path: The name or path that was given, or None for an object.
    """

    whole: data.Source
    path: str | None


def open_for_test(source: Any, limit: int | None, options: ReadOptions = NO_OPTIONS) -> Split:
    """Open any kind of `data`, once, since an iterator can be read no second time."""
    if isinstance(source, Split):
        return source
    found = find_splits(source, options, most=limit)
    whole = split_to_test(found)
    whole = replace(whole, split="all") if "all" in found else whole
    return Split(whole, _path_of(source))


def shared_data(source: Any, limit: int | None, read: Read) -> Any:
    """Data for several models. Files are opened for each, since a run knows how to read them."""
    if source is None or _path_of(source) is not None or is_pair(source):
        return source
    return open_for_test(source, limit, ReadOptions(checked_read(read)))


def options_for(source: Any, saved: Saved | None, read: Read) -> ReadOptions:
    """The caller's `read`, over that of the run. On other data the run's counts where it fits."""
    given, trained = checked_read(read), saved.recorded("data") if saved else {}
    stored = trained.get("read")
    of_run = checked_read(stored) if isinstance(stored, Mapping) else {}
    if not _same_place(_path_of(source), trained.get("source")):
        return ReadOptions(given, of_run)
    return ReadOptions({**of_run, **given}, guess=stored is None)


def is_pair(source: Any) -> bool:
    """Whether the data is two tensors, of inputs and of labels."""
    two = isinstance(source, (tuple, list)) and len(source) == 2
    return two and all(isinstance(part, Tensor) for part in source)


def _path_of(source: Any) -> str | None:
    return str(source) if isinstance(source, (str, PathLike)) else None


class Chosen(NamedTuple):
    """The images to evaluate on, with their `data.identities` and what to know about them."""

    source: data.Source
    identities: np.ndarray
    warnings: list[str]


def choose_images(
    given: Split, saved: Saved | None, limit: int | None, files: Location | None
) -> Chosen:
    """Leave out the images that a run trained on where that is possible, and else warn."""
    whole, trained = given.whole, saved.recorded("data") if saved else {}
    if "read" in trained:  # The fingerprint is of the classes as the run numbered them.
        whole = counted_from_one(whole)
    location = saved.checkpoint.location if saved else None
    seen = read_seen(location, trained) if location else None
    unsplit = whole.split in ("all", "train")
    same_place = _same_place(given.path, trained.get("source"))
    same = same_place
    if unsplit and trained.get("fingerprint"):
        same = data.fingerprint(whole) == trained["fingerprint"]
    held_out = unsplit and same and trained.get("validated_on") == "held-out"
    test = data.open_test(
        whole,
        files=None if files is None else Path(files),
        held_out=held_out,
        val_size=trained.get("val_size"),
        stratified=bool(trained.get("stratified")),
    )
    test, warnings = replace(test, split="held-out" if held_out else whole.split), []
    if seen is not None and unsplit and files is None:
        unseen = np.flatnonzero(~_among(data.identities(test), seen.train))
        if 0 < len(unseen) < len(test):
            warnings.append(
                f"The model was trained on {len(test) - len(unseen):,} of these {len(test):,} "
                f"images, so that leaves {counted(len(unseen), 'image')} to evaluate."
            )
            test = replace(test.select(unseen), split="held-out")
    test = test.limit(limit)
    identities = data.identities(test)
    if seen is not None:
        warnings += _by_content(identities, seen, test.split)
    elif same and test.split == trained.get("validated_on") != "all":
        warnings.append(f"The data has no test split, so these are the images {_CHOSE}")
    elif same and unsplit:
        warnings.append(_TOO_HIGH)
    elif same_place and unsplit:
        warnings.append(
            "This data has changed since the run, which has no record of its images. The model "
            "was probably trained on most of these, so the figures are too high."
        )
    elif location and _same_place(given.path, _validation_source(location)):
        if whole.split != "test":
            warnings.append(f"These are the images {_CHOSE}")
    elif test.split == "train":
        warnings.append(
            "These are training images. If the model saw them, the figures are too high."
        )
    return Chosen(test, identities, [*test.warnings, *warnings])


def _by_content(identities: np.ndarray, seen: Seen, split: str) -> list[str]:
    n, warnings = len(identities), []
    trained, validated = (int(_among(identities, each).sum()) for each in seen)
    if trained:
        some = f"The model was trained on {trained:,} of these {n:,} images, so the figures may be "
        warnings.append(_TOO_HIGH if trained == n else f"{some}too high.")
    if validated:
        cause = "The data has no test split, so these" if split in ("val", "held-out") else "These"
        if validated == n:
            warnings.append(f"{cause} are the images {_CHOSE}")
        else:
            verb = "is among the" if validated == 1 else "are"
            warnings.append(f"{validated:,} of these {n:,} {verb} images {_CHOSE}")
    return warnings


def _among(identities: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(identities, others) & (identities != 0)  # 0 is any unreadable image.


def _same_place(path: str | None, recorded: object) -> bool:
    return path is not None and recorded in (path, str(Path(path).expanduser().resolve()))


def _validation_source(checkpoint: str) -> object:
    """`data.val` of a run that has no record of its images."""
    with suppress(InputError, ValueError, KeyError, TypeError, RecursionError):
        return tomllib.loads((read_file(beside(checkpoint, CONFIG)) or b"").decode())["data"]["val"]
    return None
