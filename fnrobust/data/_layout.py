"""Which splits a file or a folder holds, and in which format.

People lay data out in many ways. `splits_at` first looks for a folder or some files for each split,
and then for a single split: class folders, files of one format, or a table beside the images.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..words import some_of
from ._names import SPLITS, split_in, words
from .formats import classic
from .formats.beton import beton_splits
from .formats.folders import has_images, images_in, open_folders, subfolders, visible
from .formats.lists import table_splits
from .formats.matlab import mat_splits
from .formats.npz import npy_splits, npz_splits
from .formats.shards import expand, shard_splits
from .formats.tables import is_saved, parquet_splits, saved_splits
from .options import Ambiguous, ReadOptions, read_flag
from .source import Openers, Source, with_warnings


class Format(NamedTuple):
    """A kind of file. A new format is a module in formats/, and a row of a table below.

    Attributes:
        splits: From some files to a way of opening each split in them, or else "all".
    """

    suffixes: tuple[str, ...]
    splits: Callable[[list[Path], ReadOptions], Openers]


_ALWAYS_DATA = (
    Format((".npz",), npz_splits),
    Format((".beton",), beton_splits),
    Format((".tar",), shard_splits),
    Format((".parquet",), parquet_splits),
)
_POSSIBLE_DATA = (
    Format((".npy",), npy_splits),
    Format((".csv", ".tsv", ".txt"), table_splits),
    Format((".mat",), mat_splits),
)
"""These count only where a folder has no class folders, and only if they hold images and labels."""

_FORMATS = (*_ALWAYS_DATA, *_POSSIBLE_DATA)

_SHARD_NUMBER = re.compile(r"[-_]\d{3,}(-of-\d+)?(-[0-9a-f]{16})?$")

_WRAPPERS = ("images", "image", "imgs", "img", "data", "unknown", "unlabeled", "unlabelled")
"""A folder of such a name, with no other beside it, is not a class."""


def splits_at(path: Path, options: ReadOptions) -> Openers:
    """A way to open each split of a folder, a file or a pattern of shards, or else "all"."""
    if path.is_dir():
        return (
            _several_splits(path, options)
            or _single_split(path, options)
            or {"all": partial(_without_layout, path, options)}
        )
    for kind in _FORMATS:
        if path.suffix.lower() in kind.suffixes:
            return kind.splits([path] if path.is_file() else expand(str(path)), options)
    known = ", ".join(suffix for kind in _FORMATS for suffix in kind.suffixes)
    raise InputError(f"{path} is not in a known format: {known}.")


def entries_by_name(folder: Path, options: ReadOptions) -> Openers:
    """A way to open each folder and each file of data in `folder` as one split, by its name.

    Numbered shards, such as `extra-0001.tar`, go together under the name before the number.
    """

    def open_folder(inner: Path) -> Source:
        return opener_of(splits_at(inner, options), "all", inner)()

    def open_files(kind: Format, files: list[Path]) -> Source:
        return opener_of(kind.splits(files, options), "all", files[0])()

    inner = subfolders(folder)
    found: Openers = {each.name: partial(open_folder, each) for each in inner}
    for kind in _FORMATS:
        groups: dict[str, list[Path]] = {}
        for file in _files(kind, visible(folder)):
            groups.setdefault(_name_of(file), []).append(file)
        for name, files in groups.items():
            found.setdefault(name, partial(open_files, kind, files))
    if len(found) == 1 and _is_lone(inner):  # An archive unpacked into one more folder.
        return entries_by_name(inner[0], options)
    return found


def opener_of(found: Openers, split: str, where: object) -> Callable[[], Source]:
    """The way to open a split, in something that is known to hold it under any name."""
    if split in found:
        return found[split]
    if len(found) == 1:
        return next(iter(found.values()))
    if split == "all":
        raise InputError(f"{where} is not one split, but has: {', '.join(found)}.")
    raise InputError(f"{where} has no {split} split, only: {', '.join(found)}.")


def _several_splits(folder: Path, options: ReadOptions) -> Openers:
    """The splits of a folder that has some, also where an archive unpacked into one more folder."""
    if is_saved(folder):
        return saved_splits(folder, options)
    if found := classic.splits_in(folder):
        return found
    inner, entries = subfolders(folder), visible(folder)
    if found := _split_folders(inner, entries, options):
        return found
    for kind in _ALWAYS_DATA:
        if found := _split_files(kind, entries, options):
            return found
    return _several_splits(inner[0], options) if _is_lone(inner) else {}


def _is_lone(inner: list[Path]) -> bool:
    """Whether there is just one folder, and it is no link that leads back up."""
    return len(inner) == 1 and not inner[0].parent.resolve().is_relative_to(inner[0].resolve())


def _split_folders(inner: list[Path], entries: list[Path], options: ReadOptions) -> Openers:
    """Folders such as `train/` or `seg_test/`, unless they are classes of those names."""
    candidates = _named_like_splits(inner)
    found: Openers = {}
    used: dict[str, Path] = {}
    for folder in candidates:
        split = str(split_in(folder.name))
        if inside := _single_split(folder, options):
            if split in found and folder.name.lower() not in SPLITS:
                raise Ambiguous(
                    f"{used[split]} and {folder} could both be the {split} split. Say which, as in "
                    f"{read_flag(f'{split}_split', folder.name)}."
                )
            found[split] = opener_of(inside, split, folder)
            used[split] = folder
    others = [each for each in inner if each not in candidates] if found else []
    if len(found) < len(candidates):  # A flat folder may have its labels in a table beside it.
        tables = _possible_data(entries, options)
        for folder in candidates:
            split = str(split_in(folder.name))
            if split in tables and split not in found:
                found[split] = tables[split]
                used[split] = folder
        if found and not others:
            tables.pop("all", None)
            found = tables | found
    unused = [each for each in candidates if each not in used.values()]
    return _warning_of_unused(found, unused + others, options)


def _named_like_splits(folders: list[Path]) -> list[Path]:
    """The folders that are splits if they hold labelled images."""
    exact = [each for each in folders if each.name.lower() in SPLITS]  # Such as `train`.
    loose = [each for each in folders if split_in(each.name)]  # Also such as `seg_train`.
    exact_splits = {split_in(each.name) for each in exact}
    if "train" not in exact_splits:
        are_most = 2 * len(loose) > len(folders)
        return loose if are_most or _differ_only_in_split(loose) else exact
    # Beside `train/`, a `test_set/` counts. A `val_old/` does not, unless it is chosen by name.
    tests = [each for each in loose if split_in(each.name) == "test"]
    if len(tests) == 1 and "test" not in exact_splits:
        return exact + tests
    return exact


def _single_split(folder: Path, options: ReadOptions) -> Openers:
    """Class folders, or else the files of one format. Nothing, if the images have no labels."""
    inner, entries = subfolders(folder), visible(folder)
    class_folders: Openers = {"all": partial(open_folders, folder, options)}
    has_table = any(entry.suffix.lower() in (".csv", ".tsv") for entry in entries)
    names_columns = "image" in options.given or "label" in options.given
    if len(inner) > 1 and not _differ_only_in_split(inner) and not (has_table and names_columns):
        return class_folders
    if not inner:
        for kind in _ALWAYS_DATA:
            if files := _files(kind, entries):
                return kind.splits(files, options)
    if found := _possible_data(entries, options):
        unlisted = [each for each in inner if split_in(each.name) not in (None, "train", *found)]
        return _warning_of_unused(found, unlisted, options) if len(inner) > 1 else found
    if _is_lone(inner) and inner[0].name.lower() in (*_WRAPPERS, folder.name.lower()):
        return _single_split(inner[0], options)
    if len(inner) != 1:
        return {}
    first_image = next(images_in(folder, "", []), None)
    has_loose_images = first_image is not None and "/" not in first_image
    return {} if has_loose_images else class_folders


def _differ_only_in_split(folders: list[Path]) -> bool:
    """Whether their names differ only in the split, as `seg_train` and `seg_test` do."""
    plain = {*SPLITS, *_WRAPPERS, "set"}
    rests = {tuple(word for word in words(each.name) if word not in plain) for each in folders}
    splits = {split_in(each.name) for each in folders}
    return len(rests) == 1 and len(splits) > 1 and None not in splits


def _without_layout(folder: Path, options: ReadOptions) -> Source:
    """Say why no layout fits, unless all the images can be taken for one class."""
    entries = [entry for entry in visible(folder) if entry.suffix.lower() != ".txt"]
    for kind in _POSSIBLE_DATA:
        if files := _files(kind, entries):
            kind.splits(files, options)  # This says what is wrong with them.
    if len(subfolders(folder)) < 2:
        return open_folders(folder, options)
    raise InputError(
        f"The images in {folder} have no labels. Each split needs a folder for each class, or a "
        "table of file names and labels."
    )


def _possible_data(entries: list[Path], options: ReadOptions) -> Openers:
    """The splits in files of the formats that are not always data."""
    for kind in _POSSIBLE_DATA:
        found: Openers = {}
        for split, files in _by_split(_files(kind, entries)).items():
            try:
                inside = kind.splits(files, options)
            except Ambiguous as error:
                inside = {"all": partial(_raise, error)}  # Only if that split is opened.
            except InputError:
                continue
            if "all" in inside:
                found[split] = inside["all"]
            else:
                found.update(inside)
        if len(found) > 1:
            found.pop("all", None)
        if found:
            return found
    return {}


def _raise(error: Exception) -> Source:
    raise error


def _split_files(kind: Format, entries: list[Path], options: ReadOptions) -> Openers:
    """Files such as `train.npz` and `test.npz`."""

    def opener(split: str, files: list[Path]) -> Source:
        return opener_of(kind.splits(files, options), split, files[0])()

    chosen = {name.lower() for name in options.split_names().values()}
    found: Openers = {}
    for split, files in _by_split(_files(kind, entries)).items():
        # Once the user names `val` or `val_v2`, their files are no longer taken for one split.
        named = [file for file in files if _name_of(file).lower() in chosen]
        exact = [file for file in named if _name_of(file).lower() in SPLITS]
        own = exact or [file for file in files if file not in named]
        if own and split != "all":
            found[split] = partial(opener, split, own)
    return found


def _name_of(file: Path) -> str:
    return _SHARD_NUMBER.sub("", file.stem)


def _files(kind: Format, entries: Iterable[Path]) -> list[Path]:
    return [entry for entry in entries if entry.suffix.lower() in kind.suffixes]


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(split_in(file.stem) or "all", []).append(file)
    return groups


def _warning_of_unused(found: Openers, folders: list[Path], options: ReadOptions) -> Openers:
    """The same splits, each with a warning if any of these folders holds images."""
    if not found:
        return found
    chosen = {name.lower() for name in options.split_names().values()}
    unused = [each for each in folders if each.name.lower() not in chosen]
    names = [f"{each.name}/" for each in unused if has_images(each)]
    if not names:
        return found
    warning = (
        f"Left out the images in {some_of(names)} of {folders[0].parent}: they are unlabelled, or "
        "belong to no split."
    )

    def open_with_warning(opener: Callable[[], Source]) -> Source:
        return with_warnings(opener(), warning)

    return {split: partial(open_with_warning, opener) for split, opener in found.items()}
