"""Which splits a name or a path holds, and in which format. A new format is added here."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .._errors import InputError, unknown
from . import _classic as classic
from ._arrays import open_npz
from ._beton import open_beton
from ._folders import open_folders, visible
from ._shards import expand, open_shards
from ._source import Found, Source
from ._tables import HUB, from_hub, is_saved, open_parquet, saved_splits

SAMPLE = "fashion-mnist-sample"

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def _single(read: Callable[[Path], Source]) -> Callable[[list[Path]], Source]:
    def open_one(paths: list[Path]) -> Source:
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} are both candidates. Name one file.")
        return read(paths[0])

    return open_one


_FORMATS: dict[str, Callable[[list[Path]], Source]] = {
    ".npz": _single(open_npz),
    ".beton": _single(open_beton),
    ".tar": open_shards,
    ".parquet": open_parquet,
}
"""How to open the files of one split, by their extension."""


def is_named(source: str) -> bool:
    return (
        source.lower() == SAMPLE or source.startswith(HUB) or classic.known_name(source) is not None
    )


def find_splits(source: str | Path) -> Found:
    """A way to open each of "train", "val" and "test" that is there, or else "all"."""
    text, path = str(source), Path(source).expanduser()
    if text.startswith(HUB):
        return _named_splits(from_hub(text))
    if text.lower() == SAMPLE:
        return _in_folder(Path(__file__).parent / "sample")
    if path.is_dir():
        return _in_folder(path)
    if path.is_file() or "{" in text:
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"{source} is not in a known format: {', '.join(_FORMATS)}.")
        paths = [path] if path.is_file() else expand(str(path))
        return {"all": partial(_FORMATS[path.suffix.lower()], paths)}
    if len(path.parts) > 1 or path.suffix:
        raise InputError(f"There is no data at {source}.")
    if (folder := classic.folder_of(text)) is None:
        error = unknown("data set", text, [SAMPLE, *classic.NAMES])
        raise InputError(f"{error} Or give --data a folder or a file.")
    return classic.with_names(text, _in_folder(folder))


def _in_folder(folder: Path) -> Found:
    if is_saved(folder):
        return _named_splits(saved_splits(folder))
    if found := classic.splits_in(folder):
        return found
    entries = visible(folder)
    if [entry.name for entry in entries if entry.is_dir()] == ["data"]:  # As on Hugging Face.
        entries += visible(folder / "data")
    if found := _named_splits({e.name: partial(_one_split, e) for e in entries if e.is_dir()}):
        return found
    for suffix, read in _FORMATS.items():
        groups: dict[str, list[Path]] = {}
        for file in (entry for entry in entries if entry.suffix.lower() == suffix):
            words = re.split("[^a-z]+", file.stem.lower())
            groups.setdefault(next((_SPLITS[w] for w in words if w in _SPLITS), "all"), []).append(
                file
            )
        if groups.keys() - {"all"}:
            return {
                split: partial(read, files) for split, files in groups.items() if split != "all"
            }
    return {"all": partial(_one_split, folder)}


def _one_split(folder: Path) -> Source:
    """Class folders, or else the files of one format."""
    entries = visible(folder)
    for suffix, read in _FORMATS.items() if not any(entry.is_dir() for entry in entries) else ():
        if files := [entry for entry in entries if entry.suffix.lower() == suffix]:
            return read(files)
    return open_folders(folder)


def _named_splits(openers: Found) -> Found:
    """Those whose names are names of splits, under ours."""
    known = {**_SPLITS, "all": "all"} if len(openers) == 1 else _SPLITS
    return {
        known[name.lower()]: opener for name, opener in openers.items() if name.lower() in known
    }
