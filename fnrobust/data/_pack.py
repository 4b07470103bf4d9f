"""Packing any data into ffcv's container."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError, check_range, choose
from ..files import check_writable
from .formats.beton import write_beton
from .open import every_split
from .options import Read
from .source import dtype_of, match_classes


def pack(
    source: Any,
    destination: str | PathLike[str],
    *,
    split: str | None = None,
    max_side: int | None = None,
    jpeg_quality: int | None = None,
    read: Read = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> dict[str, Path]:
    """Write data as ffcv's .beton files, and return the file of each split.

    Without `max_side` and `jpeg_quality` this is lossless. No file is overwritten.

    Args:
        source: Anything that `open_data` takes.
        destination: A .beton file, or a folder that gets one for each split.
        split: Pack only this one: "train", "val" or "test".
        max_side: Shrink images to this longer side.
        jpeg_quality: Store JPEGs of this quality, from 1 to 100, and not raw pixels.
        read: As for `open_data`. The packed files need none.
        progress: Called after each image with the split, the images done and their total.
    """
    check_range("max_side", max_side, at_least=1)
    check_range("jpeg_quality", jpeg_quality, at_least=1, at_most=100)
    found = every_split(source, read)
    destination = Path(destination)
    sources = found if split is None else {split.lower(): choose("split", split, found)}
    one_file = destination.suffix.lower() == ".beton"
    if one_file and len(sources) > 1:
        raise InputError(f"The data has the splits {', '.join(found)}. Give a folder, or --split.")
    paths = {name: destination if one_file else destination / f"{name}.beton" for name in sources}
    for path in paths.values():
        if path.exists():
            raise InputError(f"{path} already exists. Delete it, or choose another name.")
        check_writable(path)
    if dtype_of(list(sources.values())) != torch.uint8 and not (max_side or jpeg_quality):
        raise InputError(
            "A .beton file holds 8-bit pixels, so these floats cannot be packed losslessly. "
            "To accept a loss, give --max-side or --jpeg-quality."
        )
    if "train" in sources:
        sources = {k: match_classes(s, sources["train"].classes) for k, s in sources.items()}
    for name, data in sources.items():
        write_beton(
            data,
            paths[name],
            max_side=max_side,
            jpeg_quality=jpeg_quality,
            progress=None if progress is None else partial(progress, name),
        )
    return paths
