"""Images for a method that needs no labels."""

from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, check_range
from ..words import counted
from ._decode import check_depth, extensions
from .formats.folders import images_in, of_files, packed, visible
from .open import limited, log_warnings, open_source
from .options import ReadOptions
from .source import Source, Splits, relabelled, with_warnings


def open_unlabelled(source: Any, limit: int | None, options: ReadOptions) -> Splits:
    """The training images of any data, or all the images in a folder. None is held out.

    Their labels are 0, and mean nothing.
    """
    check_range("limit", limit, at_least=1)
    whole = _images(source, options)
    # The true labels, where there are any, spread a limit over the classes.
    train = _without_labels(whole) if options.guess else whole
    train = _without_labels(limited(train, limit, options))
    nothing = replace(train, labels=train.labels[:0], split="none", warnings=())
    return Splits(train, nothing, None, train.classes, whole)


def _without_labels(source: Source) -> Source:
    zeros = np.zeros(len(source.classes), np.int32)
    return relabelled(source, zeros, classes=("0",), named=False, least_label=0)


def _images(source: Any, options: ReadOptions) -> Source:
    folder = Path(source).expanduser() if isinstance(source, (str, PathLike)) else None
    if folder is None or not folder.is_dir():
        return open_source(source, read=options)
    entries = visible(folder)
    if not entries or any(entry.suffix[1:].lower() in extensions() for entry in entries):
        return _flat(folder, options)
    try:
        return open_source(source, read=options)
    except InputError:
        with suppress(InputError):
            return _flat(folder / "train" if (folder / "train").is_dir() else folder, options)
        raise


def _flat(folder: Path, options: ReadOptions) -> Source:
    others: list[str] = []
    if not (files := list(images_in(folder, "", others))):
        raise InputError(f"Found no images in {folder}.")
    labels = np.zeros(len(files), np.int32)
    source = of_files(
        str(folder), folder, packed(files), labels, None, options.counting_from_zero()
    )
    check_depth(source)
    if others:
        count = counted(len(others), "file")
        source = with_warnings(source, f"Left out {count} in {folder} that Pillow cannot read.")
    return log_warnings(source)
