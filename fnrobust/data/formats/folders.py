"""A folder for each class, with its images at any depth."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...words import counted
from .._decode import decode, extensions, is_image
from .._reader import encoded_reader, stamp_of
from ..labels import nfc_text
from ..options import ReadOptions
from ..source import Source, labelled, with_warnings

_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
_TEXT = frozenset({"txt", "json", "xml", "csv", "tsv", "md", "yaml", "yml"})
"""Annotations may be as many as the images, so these are not opened to see what they hold."""


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, less those that systems and tools leave behind."""
    return [folder / e.name for e in sorted(_listing(folder), key=lambda e: nfc_text(e.name))]


def subfolders(folder: Path) -> list[Path]:
    names = (entry.name for entry in _listing(folder) if entry.is_dir())
    return [folder / name for name in sorted(names, key=nfc_text)]


def has_images(folder: Path) -> bool:
    return next(images_in(folder, "", []), None) is not None


def open_folders(root: Path, options: ReadOptions) -> Source:
    """Classes and files are in sorted order, as torchvision has them."""
    classes = subfolders(root)
    others = [entry.name for entry in _listing(root) if not entry.is_dir()]
    files = [packed(list(images_in(root, f"{each.name}/", others))) for each in classes]
    counts = [len(each) for each in files]
    if not any(counts):
        raise InputError(
            f"Found no images in class folders in {root}. It must hold a folder for each class, "
            "train/ with val/ or test/, a table of file names and labels, or files such as "
            "train.npz."
        )
    labels = np.repeat(np.arange(len(classes)), counts)
    names = [each.name for each in classes]
    every_file = np.concatenate(files)
    source = of_files(str(root), root, every_file, labels, names, options.counting_from_zero())
    if not others:
        return source
    return with_warnings(
        source,
        f"Left out {counted(len(others), 'file')} in {root}, such as {min(others)}: only images "
        "that Pillow can read, in a class folder, are used.",
    )


def of_files(
    name: str,
    root: Path,
    files: np.ndarray,
    labels: Any,
    classes: Sequence[str] | None,
    options: ReadOptions,
) -> Source:
    """A source whose images are these files, from `packed`, below `root`."""
    base = os.fspath(root.resolve())

    def path(i: int) -> str:
        return os.path.join(base, os.fsdecode(files[i]))  # noqa: PTH118  Paths are slow to build.

    def read(i: int) -> Any:
        with open(path(i), "rb") as file:  # noqa: PTH123
            return decode(file.read(), options)

    reader = encoded_reader(read, lambda i: stamp_of(path(i)), options)
    return labelled(
        name, labels, classes, options, read=reader, locate=lambda i: os.fsdecode(files[i])
    )


def packed(names: list[str]) -> np.ndarray:
    """File names as an array of bytes. A million Python strings would take far more memory."""
    return np.array([os.fsencode(name) for name in names], "S")


def images_in(root: Path, inner: str, others: list[str]) -> Iterator[str]:
    """The images below `root / inner`, as paths from `root`. Other files are added to `others`."""
    known = extensions()

    def walk(inner: str, above: tuple[int, ...]) -> Iterator[str]:
        entries = sorted(_listing(root / inner), key=lambda entry: (entry.is_dir(), entry.name))
        here = (root / inner).stat().st_ino
        if here in above:  # A link has led back up.
            return
        for entry in entries:
            kind = entry.name.rpartition(".")[2].lower()
            if entry.is_dir():
                yield from walk(f"{inner}{entry.name}/", (*above, here))
            elif kind in known or (kind not in _TEXT and entry.is_file() and is_image(entry.path)):
                yield inner + entry.name
            else:
                others.append(inner + entry.name)

    return walk(inner, ())


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return [entry for entry in listing if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
