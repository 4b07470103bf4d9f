"""Which splits a name, a path or an object holds, and in which format."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, unknown
from ._names import SPLITS, split_in, words
from .formats import classic
from .formats.beton import beton_splits
from .formats.folders import has_images, images_in, open_folders, subfolders, visible
from .formats.lists import table_splits
from .formats.matlab import mat_splits
from .formats.npz import npy_splits, npz_splits
from .formats.objects import open_object
from .formats.shards import expand, shard_splits
from .formats.tables import HUB, from_hub, is_saved, parquet_splits, saved_splits
from .options import NO_OPTIONS, Ambiguous, ReadOptions
from .source import Found, Source, Splits, listed, noted

SAMPLE = "fashion-mnist-sample"


class Format(NamedTuple):
    """A kind of file. A new format is a file in this package and a row of `_FORMATS`.

    Attributes:
        splits: From some files to a way of opening each split in them, or else "all".
        certain: Whether such a file is always data. Others count only where a folder has no class
            folders, and only if they turn out to hold images and labels.
    """

    suffixes: tuple[str, ...]
    splits: Callable[[list[Path], ReadOptions], Found]
    certain: bool = True


_FORMATS = (
    Format((".npz",), npz_splits),
    Format((".beton",), beton_splits),
    Format((".tar",), shard_splits),
    Format((".parquet",), parquet_splits),
    Format((".npy",), npy_splits, certain=False),
    Format((".csv", ".tsv", ".txt"), table_splits, certain=False),
    Format((".mat",), mat_splits, certain=False),
)

_WRAPPERS = ("images", "image", "imgs", "img", "data", "unknown", "unlabeled", "unlabelled")
"""A folder of such a name, with no other beside it, is not a class."""


def is_named(source: str) -> bool:
    return (
        source.lower() == SAMPLE or source.startswith(HUB) or classic.known_name(source) is not None
    )


def find_splits(
    source: Any, options: ReadOptions = NO_OPTIONS, *, most: int | None = None, stream: bool = False
) -> Found:
    """A way to open each of "train", "val" and "test" that is there, or else "all".

    Args:
        most: An iterable with no random access is read no further than this many examples,
            unless they are sorted by class.
        stream: The data is for training, which can read an iterable anew in each epoch.
    """

    def one_of(data: Any, split: str) -> Source:
        own = split == "train" or not stream
        found = find_splits(data, options, most=most if own else None, stream=stream and own)
        return _own(found, split, data)()

    if isinstance(source, (str, PathLike)):
        return _at(source, options)
    if isinstance(source, Splits):
        source = {"train": source.train, "val": source.val, "test": source.test}
    if isinstance(source, Mapping) and source and all(str(k).lower() in SPLITS for k in source):
        parts = {SPLITS[str(k).lower()]: data for k, data in source.items() if data is not None}
        return {split: partial(one_of, data, split) for split, data in parts.items()}
    return {"all": partial(open_object, source, options, most, stream=stream)}


def _at(source: str | PathLike[str], options: ReadOptions) -> Found:
    text, path = str(source), Path(source).expanduser()
    if text.startswith(HUB):
        return _named_splits(from_hub(text, options))
    if text.lower() == SAMPLE:
        return _in_folder(Path(__file__).parent / "sample", options)
    if path.is_dir():
        return _in_folder(path, options)
    if path.is_file() or "{" in text:
        kind = next((each for each in _FORMATS if path.suffix.lower() in each.suffixes), None)
        if kind is None:
            known = ", ".join(suffix for each in _FORMATS for suffix in each.suffixes)
            raise InputError(f"{source} is not in a known format: {known}.")
        return kind.splits([path] if path.is_file() else expand(str(path)), options)
    if len(path.parts) > 1 or path.suffix:
        raise InputError(f"There is no data at {source}.")
    if (folder := classic.folder_of(text)) is None:
        error = unknown("data set", text, [SAMPLE, *classic.NAMES])
        raise InputError(f"{error} Or give --data a folder or a file.")
    return classic.with_names(text, _in_folder(folder, options))


def _in_folder(folder: Path, options: ReadOptions) -> Found:
    return (
        _splits_in(folder, options)
        or _one_split(folder, options)
        or {"all": partial(_unlabelled, folder, options)}
    )


def _splits_in(folder: Path, options: ReadOptions) -> Found:
    """The splits of a folder that has some, also where an archive unpacked into one more folder."""
    if is_saved(folder):
        return _named_splits(saved_splits(folder, options))
    if found := classic.splits_in(folder):
        return found
    inner, entries = subfolders(folder), visible(folder)
    if found := _split_folders(inner, entries, options):
        return found
    for kind in (each for each in _FORMATS if each.certain):
        if found := _split_files(kind, entries, options):
            return found
    return _splits_in(inner[0], options) if _is_lone(inner) else {}


def _is_lone(inner: list[Path]) -> bool:
    """Whether there is just one folder, and it is no link that leads back up."""
    return len(inner) == 1 and not inner[0].parent.resolve().is_relative_to(inner[0].resolve())


def _split_folders(inner: list[Path], entries: list[Path], options: ReadOptions) -> Found:
    """Folders such as `train/` or `seg_test/`, unless they are classes of those names."""
    named, found, used = _like_splits(inner), {}, dict[str, Path]()
    for folder in named:
        split = str(split_in(folder.name))
        if inside := _one_split(folder, options):
            if split in found and folder.name.lower() not in SPLITS:
                raise InputError(f"{used[split]} and {folder} could both be the {split} split.")
            found[split], used[split] = _own(inside, split, folder), folder
    others = [each for each in inner if each not in named] if found else []
    if len(found) < len(named):  # A flat folder may have its labels in a table beside it.
        tables = _uncertain(entries, options)
        for folder in named:
            if (split := str(split_in(folder.name))) in tables.keys() - found.keys():
                found[split], used[split] = tables[split], folder
        if found and not others:
            found = {**{k: v for k, v in tables.items() if k != "all"}, **found}
    return _leaving_out(found, [each for each in named if each not in used.values()] + others)


def _like_splits(folders: list[Path]) -> list[Path]:
    """The folders that are splits if they hold labelled images."""
    exact = [each for each in folders if each.name.lower() in SPLITS]
    loose = [each for each in folders if split_in(each.name)]
    splits = {split_in(each.name) for each in exact}
    if "train" not in splits:
        return loose if 2 * len(loose) > len(folders) or _are_splits(loose) else exact
    # Not a `val_old/`: runs that were stored with it there have held out images instead.
    tests = [each for each in loose if split_in(each.name) == "test"]
    return exact + tests if len(tests) == 1 and "test" not in splits else exact


def _one_split(folder: Path, options: ReadOptions) -> Found:
    """Class folders, or else the files of one format. Nothing, if the images have no labels."""
    inner, entries = subfolders(folder), visible(folder)
    has_table = any(entry.suffix.lower() in (".csv", ".tsv") for entry in entries)
    wants_table = has_table and not options.given.keys().isdisjoint({"image", "label"})
    if len(inner) > 1 and not _are_splits(inner) and not wants_table:
        return {"all": partial(open_folders, folder, options)}
    for kind in (each for each in _FORMATS if each.certain and not inner):
        if files := _files(kind, entries):
            return kind.splits(files, options)
    if found := _uncertain(entries, options):
        unlisted = [e for e in inner if split_in(e.name) not in (None, "train", *found)]
        return _leaving_out(found, unlisted if len(inner) > 1 else [])
    if _is_lone(inner) and inner[0].name.lower() in (*_WRAPPERS, folder.name.lower()):
        return _one_split(inner[0], options)
    one_class = len(inner) == 1 and "/" in next(images_in(folder, "", []), "/")
    return {"all": partial(open_folders, folder, options)} if one_class else {}


def _are_splits(folders: list[Path]) -> bool:
    """Whether their names differ only in the split, as `seg_train` and `seg_test` do."""
    plain = {*SPLITS, *_WRAPPERS, "set"}
    rests = {tuple(word for word in words(each.name) if word not in plain) for each in folders}
    splits = {split_in(each.name) for each in folders}
    return len(rests) == 1 and len(splits) > 1 and None not in splits


def _unlabelled(folder: Path, options: ReadOptions) -> Source:
    """Say why no layout fits, unless all the images can be taken for one class."""
    entries = [entry for entry in visible(folder) if entry.suffix.lower() != ".txt"]
    for kind in (each for each in _FORMATS if not each.certain):
        if files := _files(kind, entries):
            kind.splits(files, options)  # This says what is wrong with them.
    if len(subfolders(folder)) < 2:
        return open_folders(folder, options)
    raise InputError(
        f"The images in {folder} have no labels. Each split needs a folder for each class, or a "
        "table of file names and labels."
    )


def _uncertain(entries: list[Path], options: ReadOptions) -> Found:
    """The splits in files of the formats that are not always data."""
    for kind in (each for each in _FORMATS if not each.certain):
        found: Found = {}
        for split, files in _by_split(_files(kind, entries)).items():
            try:
                inside = kind.splits(files, options)
            except Ambiguous as error:
                inside = {"all": partial(_raise, error)}
            except InputError:
                continue
            found.update({split: inside["all"]} if "all" in inside else inside)
        if found:
            return {k: v for k, v in found.items() if k != "all" or len(found) == 1}
    return {}


def _raise(error: Exception) -> Source:
    raise error


def _split_files(kind: Format, entries: list[Path], options: ReadOptions) -> Found:
    def opener(split: str, files: list[Path]) -> Source:
        return _own(kind.splits(files, options), split, files[0])()

    groups = _by_split(_files(kind, entries))
    return {split: partial(opener, split, each) for split, each in groups.items() if split != "all"}


def _files(kind: Format, entries: Iterable[Path]) -> list[Path]:
    return [entry for entry in entries if entry.suffix.lower() in kind.suffixes]


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(split_in(file.stem) or "all", []).append(file)
    return groups


def _own(found: Found, split: str, where: object) -> Callable[[], Source]:
    """The opener of a split, in something that is known to hold that split."""
    if split in found or len(found) == 1:
        return found.get(split) or next(iter(found.values()))
    raise InputError(f"{where} has no {split} split, only: {', '.join(found)}.")


def _leaving_out(found: Found, folders: list[Path]) -> Found:
    if not found or not (names := [f"{each.name}/" for each in folders if has_images(each)]):
        return found
    note = (
        f"Left out the images in {listed(names)} of {folders[0].parent}: they are unlabelled, or "
        "belong to no split."
    )
    return {split: partial(lambda o: noted(o(), note), opener) for split, opener in found.items()}


def _named_splits(openers: Found) -> Found:
    """Those whose names are names of splits, under ours."""
    known = {**SPLITS, "all": "all"} if len(openers) == 1 else SPLITS
    return {
        known[name.lower()]: opener for name, opener in openers.items() if name.lower() in known
    }
