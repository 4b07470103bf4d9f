"""A folder for each class, with its images at any depth."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._errors import InputError
from ._decode import EXTENSIONS, decode
from ._source import Source, composed, labelled

_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, less those that systems and tools leave behind."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    return sorted(entries, key=lambda entry: composed(entry.name))


def open_folders(root: Path) -> Source:
    """Classes and files are in sorted order, as torchvision has them."""
    classes = [entry for entry in visible(root) if entry.is_dir()]
    # Arrays of bytes, because a million Python strings would take far more memory.
    files = [np.array([os.fsencode(p) for p in _images(root, c.name, ())], "S") for c in classes]
    counts = [len(each) for each in files]
    if not any(counts):
        raise InputError(
            f"Found no images in {root}. It must hold a folder for each class, or train/ with val/ "
            "or test/, or files such as train.npz."
        )
    names = np.concatenate(files)
    return labelled(
        str(root),
        np.repeat(np.arange(len(classes)), counts),
        [each.name for each in classes],
        read=lambda i: decode((root / os.fsdecode(names[i])).read_bytes()),
        locate=lambda i: os.fsdecode(names[i]),
    )


def _images(root: Path, inner: str, above: tuple[int, ...]) -> Iterator[str]:
    try:
        with os.scandir(root / inner) as listing:
            entries = sorted(listing, key=lambda entry: (entry.is_dir(), entry.name))
        here = (root / inner).stat().st_ino
    except OSError as error:
        raise InputError(f"Cannot read {root / inner}: {error.strerror}.") from error
    for entry in entries if here not in above else ():  # A link may lead back up.
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_dir():
            yield from _images(root, f"{inner}/{entry.name}", (*above, here))
        elif entry.name.rpartition(".")[2].lower() in EXTENSIONS:
            yield f"{inner}/{entry.name}"
