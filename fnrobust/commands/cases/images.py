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

from ... import data
from ...data.open import split_to_test
from ...data.options import NO_OPTIONS, Read, ReadOptions, checked_read
from ...data.source import counted_from_one
from ...data.splits import find_splits
from ...errors import InputError
from ...opening import Location, ModelSource
from ...report.caveats import Caveat
from ...runs.storage.folder import CONFIG
from ...runs.storage.remote import read_file
from ...runs.storage.seen import Seen, beside, read_seen
from ...words import counted

_TOO_HIGH = Caveat(
    "training_images", "The model was trained on these images, so the figures are too high."
)
_FEW = 0.01  # Of the images. Many data sets repeat a few training images among those for testing.


class Split(NamedTuple):
    """The split of a data set that is for testing: test, else val, else all that there is.

    Attributes:
        path: The name or path that was given, or None for an object.
        is_named: Whether the caller chose the split by its name. It is then taken whole.
    """

    whole: data.Source
    path: str | None
    is_named: bool = False


def open_for_test(source: Any, limit: int | None, options: ReadOptions = NO_OPTIONS) -> Split:
    """Open any kind of `data`, once, since an iterator can be read no second time."""
    if isinstance(source, Split):
        return source
    found = find_splits(source, options, most=limit)
    whole = split_to_test(found)
    if "all" in found:
        whole = replace(whole, split="all")
    return Split(whole, _path_of(source), is_named="test_split" in options.given)


def shared_data(source: Any, limit: int | None, read: Read) -> Any:
    """Data for several models. Files are opened for each, since a run knows how to read them."""
    if source is None or _path_of(source) is not None or is_pair(source):
        return source
    return open_for_test(source, limit, ReadOptions(checked_read(read)))


def options_for(source: Any, model: ModelSource, read: Read) -> ReadOptions:
    """The caller's `read`, over that of the run. On other data the run's counts where it fits."""
    given, trained = checked_read(read), model.recorded("data")
    stored = trained.get("read")  # A run with `data.guess` records none.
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
    warnings: list[Caveat]


def choose_images(
    given: Split, model: ModelSource, limit: int | None, files: Location | None
) -> Chosen:
    """Leave out the images that a run trained on where that is possible, and else warn."""
    whole, trained = given.whole, model.recorded("data")
    if "read" in trained:  # The fingerprint is of the classes as the run numbered them.
        whole = counted_from_one(whole)
    may_be_training_data = whole.split in ("all", "train")
    if may_be_training_data and trained.get("fingerprint"):
        is_runs_data = data.fingerprint(whole) == trained["fingerprint"]
    else:
        is_runs_data = _same_place(given.path, trained.get("source"))

    may_leave_out = may_be_training_data and not given.is_named
    held_out = may_leave_out and is_runs_data and trained.get("validated_on") == "held-out"
    test = data.open_test(
        whole,
        files=None if files is None else Path(files),
        held_out=held_out,
        val_size=trained.get("val_size"),
        stratified=bool(trained.get("stratified")),
    )
    test = replace(test, split="held-out" if held_out else whole.split)

    location = model.checkpoint.location if model.checkpoint else None
    seen = read_seen(location, trained) if location else None
    warnings: list[Caveat] = []
    if seen is not None and may_leave_out and files is None:
        test, warnings = _without_training_images(test, seen)
    test = test.limit(limit)
    identities = data.identities(test)
    if seen is not None:
        warnings += _warnings_by_content(identities, seen, test.split)
    else:
        warnings += _warnings_by_place(given, test.split, model, is_runs_data)
    return Chosen(test, identities, [*warnings_of_reading(test), *warnings])


def warnings_of_reading(source: data.Source) -> list[Caveat]:
    """What the reader of these images passed over."""
    return [Caveat("images_left_out", text) for text in source.warnings]


def _without_training_images(test: data.Source, seen: Seen) -> tuple[data.Source, list[Caveat]]:
    """The images that the run did not train on, unless that is none, with a warning."""
    unseen = np.flatnonzero(~_among(data.identities(test), seen.train))
    if len(unseen) in (0, len(test)):
        return test, []
    return replace(test.select(unseen), split="held-out"), [
        Caveat(
            "images_left_out",
            f"The model was trained on {len(test) - len(unseen):,} of these {len(test):,} images, "
            f"so that leaves {counted(len(unseen), 'image')} to evaluate.",
        )
    ]


def _warnings_by_content(identities: np.ndarray, seen: Seen, split: str) -> list[Caveat]:
    """Say how many of the images the run trained or validated on."""
    count, warnings = len(identities), []
    trained = int(_among(identities, seen.train).sum())
    validated = int(_among(identities, seen.val).sum())
    if trained == count:
        warnings.append(_TOO_HIGH)
    elif trained:
        code = "training_images" if trained > _FEW * count else "few_training_images"
        warnings.append(
            Caveat(
                code,
                f"The model was trained on {trained:,} of these {count:,} images, so the figures "
                "may be too high.",
            )
        )
    if validated == count:
        cause = "The data has no test split, so these" if split in ("val", "held-out") else "These"
        warnings.append(_validated(f"{cause} are the"))
    elif validated:
        verb = "is among the" if validated == 1 else "are"
        warnings.append(_validated(f"{validated:,} of these {count:,} {verb}"))
    return warnings


def _warnings_by_place(
    given: Split, split: str, model: ModelSource, is_runs_data: bool
) -> list[Caveat]:
    """What can be told without a record of the run's images, as for a checkpoint by itself."""
    trained = model.recorded("data")
    may_be_training_data = given.whole.split in ("all", "train")
    if is_runs_data and split != "all" and split == trained.get("validated_on"):
        cause = "These" if given.is_named else "The data has no test split, so these"
        return [_validated(f"{cause} are the")]
    if may_be_training_data and is_runs_data:
        return [_TOO_HIGH]
    if may_be_training_data and _same_place(given.path, trained.get("source")):
        return [
            Caveat(
                "training_images",
                "This data has changed since the run, which has no record of its images. The model "
                "was probably trained on most of these, so the figures are too high.",
            )
        ]
    location = model.checkpoint.location if model.checkpoint else None
    if location and _same_place(given.path, _validation_source(location)):
        return [] if given.whole.split == "test" else [_validated("These are the")]
    if split == "train":
        return [
            Caveat(
                "training_images",
                "These are training images. If the model saw them, the figures are too high.",
            )
        ]
    return []


def _validated(which: str) -> Caveat:
    return Caveat(
        "validation_images",
        f"{which} images that chose the best checkpoint. The figures may be a little optimistic.",
    )


def _among(identities: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(identities, others) & (identities != 0)  # 0 is any unreadable image.


def _same_place(path: str | None, recorded: object) -> bool:
    return path is not None and recorded in (path, str(Path(path).expanduser().resolve()))


def _validation_source(checkpoint: str) -> object:
    """`data.val` of a run that has no record of its images."""
    with suppress(InputError, ValueError, KeyError, TypeError, RecursionError):
        return tomllib.loads((read_file(beside(checkpoint, CONFIG)) or b"").decode())["data"]["val"]
    return None
