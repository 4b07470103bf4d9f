"""`Reader`: the function that reads a source's images, with facts about it that the loader needs.

Two kinds of hash appear here. An *identity* is of an image's pixels. A *stamp* is of its file's
name, size and times: it is quick to find, and is the key under which the identity is cached.
"""

import hashlib
import os
import weakref
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from ..errors import InputError
from .options import ReadOptions

Pixels: TypeAlias = Image.Image | np.ndarray
"""An image in Pillow's mode "L" or "RGB", or an H×W×C array: uint8, or float32 in [0, 1]."""

OfRows: TypeAlias = Callable[[np.ndarray], np.ndarray]

DAMAGED = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)
"""How NumPy fails on an .npz file that is missing or damaged."""


@dataclass(frozen=True, eq=False)
class Reader:
    """A source's `read`. The facts belong to the function, so that replacing it drops them.

    Attributes:
        pixels: Image i at its full precision. A seed selects its random transforms, if any.
        stamps: For some rows, numbers that are quick to find and change whenever the image may
            have changed. With them, the images' identities are cached.
        identities: Of some rows, if they are known already.
        floats: Whether `pixels` gives floats.
        prepared: Whether the images come at the size that the user wants, as arrays do.
        seeded: Whether it sets the global generators, so that threads cannot share the work.
        forks: Whether it is known to work in forked processes.
        repeatable: Whether a row and a seed always give the same image.
        stream: The iterable, for a source that has no random access.
    """

    pixels: Callable[[int, int | None], Pixels]
    stamps: OfRows | None = None
    identities: OfRows | None = None
    floats: bool = False
    prepared: bool = False
    seeded: bool = False
    forks: bool = True
    repeatable: bool = True
    stream: Any = None

    def __call__(self, row: int) -> Image.Image:
        return as_image(self.pixels(row, None))

    def through(self, row: Callable[[Any], Any]) -> "Reader":
        """A reader whose image i is this one's image `row(i)`."""
        if self.stream is not None:
            raise InputError(f"Examples cannot be selected from {self.stream.name} by position.")

        def moved(of: OfRows | None) -> OfRows | None:
            return None if of is None else lambda rows: of(row(rows))

        return replace(
            self,
            pixels=lambda i, seed: self.pixels(int(row(i)), seed),
            stamps=moved(self.stamps),
            identities=moved(self.identities),
        )


class File:
    """A file that threads and forked processes read at any offset. It keeps nothing resident."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path.resolve(), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def stamp(self) -> int:
        return stamp_of(self._path, os.fstat(self._descriptor))

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise EOFError("the file is cut short")
        return data


def encoded_reader(
    read: Callable[[int], Image.Image], stamp: Callable[[int], int], options: ReadOptions
) -> Reader:
    """A reader of encoded images, from one image and its stamp."""

    def stamps(rows: np.ndarray) -> np.ndarray:
        found = np.zeros(len(rows), np.uint64)
        for i, row in enumerate(rows.tolist()):
            with suppress(OSError):  # A missing image is reported when it is read.
                found[i] = stamp(row)
        return found ^ stamp_of_options(options)

    return Reader(lambda i, _: read(i), stamps=stamps)


def stamp_of(path: Path | str, status: os.stat_result | None = None) -> int:
    """A number below 2^63 for this version of a file."""
    status = status or os.stat(path)  # noqa: PTH116  A million paths are slow to build.
    times = b" %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return short_hash(os.fsencode(path) + times) >> 1


def stamp_of_options(options: ReadOptions) -> np.uint64:
    """What to mix into stamps, since the same file gives other pixels under another scale."""
    white = options.get("pixel_max")
    return np.uint64(0 if white is None else short_hash(repr(white).encode()))


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def identity(pixels: Pixels) -> int:
    """A hash of the size and the RGB values. Floats count as the 8-bit values that they equal."""
    values = np.atleast_3d(np.asarray(pixels))
    if values.dtype != np.uint8:
        rounded = as_bytes(values)
        values = rounded if np.array_equal(as_floats(rounded), values) else values
    values = values if values.shape[2] == 3 else values.repeat(3, 2)
    return short_hash(b"%d %d " % values.shape[:2] + values.tobytes())


def as_image(pixels: Pixels) -> Image.Image:
    """The image in 8 bits, to which floats are rounded."""
    if isinstance(pixels, Image.Image):
        return pixels
    pixels = as_bytes(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def is_float(pixels: Pixels) -> bool:
    return isinstance(pixels, np.ndarray) and pixels.dtype != np.uint8


def as_bytes(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.uint8 else np.rint(values * 255).astype(np.uint8)


def as_floats(values: np.ndarray) -> np.ndarray:
    return values / np.float32(255) if values.dtype == np.uint8 else values
