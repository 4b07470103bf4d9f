"""Which splits a name, a path or a Python object holds, and which of them is used for what."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ..errors import InputError, unknown
from ._layout import entries_by_name, opener_of, splits_at
from ._names import SPLITS
from .formats import classic
from .formats.objects import open_object
from .formats.tables import HUB, from_hub, is_saved
from .options import NO_OPTIONS, Ambiguous, ReadOptions, read_flag
from .source import Openers, Source, Splits

SAMPLE = "fashion-mnist-sample"


def is_named(source: str) -> bool:
    """Whether this is the name of a data set that we can find, and not a path."""
    is_classic = classic.known_name(source) is not None
    return is_classic or source.lower() == SAMPLE or source.startswith(HUB)


def find_splits(
    source: Any, options: ReadOptions = NO_OPTIONS, *, most: int | None = None, stream: bool = False
) -> Openers:
    """A way to open each of "train", "val" and "test" that is there, or else "all".

    Args:
        most: An iterable with no random access is read no further than this many examples,
            unless they are sorted by class.
        stream: The data is for training, which can read an iterable anew in each epoch.
    """
    if options.split_names():
        return _chosen_splits(source, options, most, stream)
    stored = _stored_splits(source, options, most, stream)
    if "all" in stored:
        return stored
    if found := _in_usual_roles(stored):
        return found
    raise InputError(
        f"None of the splits of {source} is called train, val or test: {', '.join(stored)}. "
        f"Choose one, as in {read_flag('test_split', next(iter(stored), 'NAME'))}."
    )


def _stored_splits(source: Any, options: ReadOptions, most: int | None, stream: bool) -> Openers:
    """The splits that the data has, by the names that its format gives them, or else "all"."""
    if isinstance(source, Splits):
        source = {"train": source.train, "val": source.val, "test": source.test}
    if isinstance(source, (str, PathLike)):
        return _stored_at(str(source), options)
    if _is_dictionary_of_splits(source):
        return _in_dictionary(source, options, most, stream)
    return {"all": partial(open_object, source, options, most, stream=stream)}


def _in_usual_roles(stored: Openers) -> Openers:
    """The splits that are called train, val or test, or the like."""
    roles = {name: SPLITS[name.lower()] for name in stored if name.lower() in SPLITS}
    return {role: partial(_as_split, stored[name], role) for name, role in roles.items()}


def _chosen_splits(source: Any, options: ReadOptions, most: int | None, stream: bool) -> Openers:
    """Each split that the user named, in the role given to it. The rest keep their usual roles."""
    folder = _folder_of(source)
    entries = {} if folder is None else entries_by_name(folder, options)
    try:
        stored = _stored_splits(source, options, most, stream)
    except Ambiguous:
        if not entries:
            raise
        stored = {}  # Two folders could be one split, which is why the user names one.
    usual = _in_usual_roles(stored)
    stored.pop("all", None)
    chosen: Openers = {}
    for role, wanted in options.split_names().items():
        name, opener = _split_called(wanted, stored, entries)
        usual_role = SPLITS.get(name.lower(), name)
        usual.pop(usual_role, None)
        # A report says which split its figures are of.
        chosen[role] = partial(_as_split, opener, usual_role if role == "test" else role)
    return usual | chosen


def _split_called(
    wanted: str, stored: Openers, entries: Openers
) -> tuple[str, Callable[[], Source]]:
    """The name and the opener of a split, in any letter case, or with `valid` for `val`."""
    role = SPLITS.get(wanted.lower())
    # The format knows best, as when a table labels `train/`, but not of `val/` beside `valid/`.
    has_twins = sum(SPLITS.get(name.lower(), "") == role for name in entries) > 1
    available = stored | entries if has_twins else entries | stored
    if not available:
        raise InputError(f"The data has no splits, so {wanted!r} cannot be chosen.")
    matches = [name for name in available if name == wanted]
    matches += [name for name in available if name.lower() == wanted.lower()]
    matches += [name for name in available if SPLITS.get(name.lower(), "") == role]
    if not matches:
        raise unknown("split", wanted, available)
    return matches[0], available[matches[0]]


def _as_split(opener: Callable[[], Source], name: str) -> Source:
    return replace(opener(), split=name)


def _is_dictionary_of_splits(source: Any) -> bool:
    if not isinstance(source, Mapping) or not source:
        return False
    return all(str(key).lower() in SPLITS for key in source)


def _in_dictionary(
    parts: Mapping[Any, Any], options: ReadOptions, most: int | None, stream: bool
) -> Openers:
    def open_part(data: Any, split: str) -> Source:
        whole = options.without_split_names()
        if stream and split != "train":  # Training's limit is not for its other splits.
            found = find_splits(data, whole)
        else:
            found = find_splits(data, whole, most=most, stream=stream)
        return opener_of(found, split, data)()

    splits = {SPLITS[str(key).lower()]: data for key, data in parts.items() if data is not None}
    return {split: partial(open_part, data, split) for split, data in splits.items()}


def _stored_at(source: str, options: ReadOptions) -> Openers:
    if source.startswith(HUB):
        return from_hub(source, options)
    found = splits_at(_path_of(source), options)
    return found if Path(source).expanduser().exists() else classic.with_names(source, found)


def _folder_of(source: Any) -> Path | None:
    """The folder whose entries may be chosen as splits, if the data is one."""
    if not isinstance(source, (str, PathLike)) or str(source).startswith(HUB):
        return None
    path = _path_of(str(source))
    return path if path.is_dir() and not is_saved(path) else None


def _path_of(source: str) -> Path:
    """Where a name or a path leads. A data set that we know by name is downloaded if need be."""
    if source.lower() == SAMPLE:
        return Path(__file__).parent / "sample"
    path = Path(source).expanduser()
    if path.exists() or "{" in source:
        return path
    if len(path.parts) > 1 or path.suffix:
        raise InputError(f"There is no data at {source}.")
    folder = classic.folder_of(source)
    if folder is None:
        error = unknown("data set", source, [SAMPLE, *classic.NAMES])
        raise InputError(f"{error} Or give --data a folder or a file.")
    return folder
