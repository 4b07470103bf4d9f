"""The published layouts of corrupted test sets (Hendrycks & Dietterich 2019)."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...words import counted
from ..options import ReadOptions
from ..source import Source
from .arrays import arrays
from .folders import open_folders, subfolders, visible

USUAL = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
"""They are meant for validation, and are left out of the published mean."""

SEVERITIES = (1, 2, 3, 4, 5)

_DEPTH = 3  # The archives unpack into a folder for each family, such as blur/.


class Corrupted(NamedTuple):
    """The test images under one corruption, at one severity."""

    name: str
    severity: int
    source: Source


def open_corruptions(folder: Path, options: ReadOptions) -> list[Corrupted]:
    """Every set in a folder, in the published order."""
    if not folder.is_dir():
        raise InputError(f"There is no folder of corruptions at {folder}.")
    found: dict[tuple[str, int], Corrupted] = {}
    for each in _sets(folder.resolve(), _DEPTH, options):
        other = found.setdefault((each.name, each.severity), each)
        if other is not each:
            raise InputError(f"{other.source.name} and {each.source.name} are one corruption.")
    if not found:
        raise InputError(
            f"Found no corruptions in {folder}. It must hold NAME.npy files with labels.npy, as "
            "CIFAR-10-C does, or folders NAME/SEVERITY/CLASS, as ImageNet-C does."
        )
    others = sorted({name for name, _ in found} - {*USUAL, *EXTRA})
    order = [*USUAL, *others, *EXTRA]
    return sorted(found.values(), key=lambda each: (order.index(each.name), each.severity))


def _sets(folder: Path, depth: int, options: ReadOptions) -> Iterator[Corrupted]:
    inner = subfolders(folder)
    files = {path.stem.lower(): path for path in visible(folder) if path.suffix.lower() == ".npy"}
    if files:
        if "labels" not in files:
            raise InputError(f"{folder} has .npy files of images, but no labels.npy.")
        labels = _array(files.pop("labels"))
        for name, path in files.items():
            yield from _severities(name, path, labels, options)
    elif inner and {each.name for each in inner} <= set(map(str, SEVERITIES)):
        for each in inner:
            yield Corrupted(folder.name.lower(), int(each.name), open_folders(each, options))
    elif depth:
        for each in inner:
            yield from _sets(each, depth - 1, options)


def _severities(
    name: str, path: Path, labels: np.ndarray, options: ReadOptions
) -> Iterator[Corrupted]:
    images = _array(path)
    count, left = divmod(len(images), len(SEVERITIES))
    if left or len(labels) not in (count, len(images)):
        raise InputError(
            f"{path} has {counted(len(images), 'image')} for {counted(len(labels), 'label')}. It "
            "must hold five severities of equal length, one after another, with a label for each "
            "image."
        )
    for severity in SEVERITIES:
        rows = slice((severity - 1) * count, severity * count)
        own = labels if len(labels) == count else labels[rows]
        source = arrays(images[rows], np.array(own), name=str(path), read=options)
        yield Corrupted(name, severity, source)


def _array(path: Path) -> np.ndarray:
    try:
        return np.atleast_1d(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers: {error}") from error
