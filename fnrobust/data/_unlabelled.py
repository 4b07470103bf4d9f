"""Images for a method that needs no labels."""

from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .._support.errors import InputError, check_range
from ._decode import extensions
from ._folders import counted, images_in, of_files, packed, visible
from ._open import announced, open_source
from ._source import Source, Splits, noted
from ._summary import darkness


def open_unlabelled(source: Any, limit: int | None = None) -> Splits:
    """The training images of any data, or all the images in a folder. None is held out.

    Their labels are 0, and mean nothing.
    """
    check_range("limit", limit, at_least=1)
    whole = _images(source)
    train = replace(whole, labels=np.zeros_like(whole.labels), classes=("0",), named=False)
    train = train.limit(limit)
    nothing = replace(train, labels=train.labels[:0], split="none", warnings=())
    return Splits(train, nothing, None, train.classes, whole)


def _images(source: Any) -> Source:
    folder = Path(source).expanduser() if isinstance(source, (str, PathLike)) else None
    if folder is None or not folder.is_dir():
        return open_source(source)
    entries = visible(folder)
    if not entries or any(entry.suffix[1:].lower() in extensions() for entry in entries):
        return _flat(folder)
    try:
        return open_source(source)
    except InputError:
        with suppress(InputError):
            return _flat(folder / "train" if (folder / "train").is_dir() else folder)
        raise


def _flat(folder: Path) -> Source:
    others: list[str] = []
    if not (files := list(images_in(folder, "", others))):
        raise InputError(f"Found no images in {folder}.")
    source = of_files(str(folder), folder, packed(files), np.zeros(len(files), np.int32), None)
    left_out = f"Left out {counted(len(others), 'file')} in {folder} that Pillow cannot read."
    return announced(noted(source, *darkness(source), *[left_out] * bool(others)))
