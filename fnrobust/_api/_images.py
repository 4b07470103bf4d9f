"""Which images to evaluate on, and whether the model's run has seen them."""

import tomllib
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import data
from .._support.errors import InputError
from ..data._layout import find_splits
from ..runs._folder import CONFIG
from ..runs._remote import read_file
from ..runs._seen import Seen, beside, read_seen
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


def open_for_test(source: Any, limit: int | None) -> Split:
    """Open any kind of `data`, once, since an iterator can be read no second time."""
    if isinstance(source, Split):
        return source
    found = find_splits(source, most=limit)
    split = next(name for name in ("test", "val", "all", "train") if name in found)
    path = str(source) if isinstance(source, (str, PathLike)) else None
    return Split(replace(found[split](), split=split), path)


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
                f"images, so only the other {len(unseen):,} are evaluated."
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
        warnings += [f"These are the images {_CHOSE}"] * (whole.split != "test")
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
        which = cause if validated == n else f"{validated:,} of these {n:,}"
        warnings.append(f"{which} are {'the ' * (validated == n)}images {_CHOSE}")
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
