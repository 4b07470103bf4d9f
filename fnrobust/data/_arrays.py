"""Arrays: in memory, and in .npz files of any size."""

import math
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._errors import InputError
from ._source import Source, labelled

_IN_MEMORY_BYTES = 2**28
_COMPRESSED_BYTES = 2**33


def arrays(
    images: Any, labels: Any, classes: Sequence[str] | None = None, *, name: str = "the array"
) -> Source:
    """A source over arrays or CPU tensors, which are not copied. A `numpy.memmap` works too.

    Args:
        images: uint8, N×H×W or N×H×W×C, with 1 or 3 channels.
        labels: N class numbers, counted from 0.
        classes: The name of each class.
    """
    images = np.asarray(images)
    shape = _checked(name, images.shape, images.dtype)
    pixels = images if images.ndim == 4 else images[..., None]
    return _source(name, shape[0], pixels.__getitem__, labels, classes)


def open_npz(path: Path) -> Source:
    """An .npz file. Large uncompressed ones stay on disk, and are read an image at a time."""
    name = str(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(m.filename).stem.lower(): m for m in archive.infolist()}
            images = members.get("images") or members.get("image")
            numbers = members.get("labels") or members.get("label")
            if images is None or numbers is None:
                raise InputError(
                    f"{name} must hold the arrays 'images' and 'labels', "
                    f"but holds: {', '.join(members) or 'nothing'}."
                )
            with archive.open(images) as file:
                shape, fortran, dtype = _header(file)
                header_bytes = file.tell()
            shape = _checked(name, shape, dtype)
            if images.file_size < header_bytes + math.prod(shape):
                raise ValueError("the images are cut short")
            labels = _whole(archive, numbers)
            classes = _names(_whole(archive, members["classes"])) if "classes" in members else None
            stored = images.compress_type == zipfile.ZIP_STORED
            if stored and not fortran and images.file_size > _IN_MEMORY_BYTES:
                take = _rows_on_disk(path, images, header_bytes, shape)
                return _source(name, shape[0], take, labels, classes)
            return arrays(_whole(archive, images), labels, classes, name=name)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {name} as an .npz file: {error}") from error


class File:
    """A file that threads read at any offset. Unlike a memory map, it keeps nothing resident."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise EOFError("the file is cut short")
        return data


def _source(
    name: str,
    count: int,
    take: Callable[[np.ndarray], np.ndarray],
    labels: Any,
    classes: Sequence[str] | None,
) -> Source:
    def read(i: int) -> Image.Image:
        pixels = take(np.array([i]))[0]
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    source = labelled(name, labels, classes, read=read, take=take)
    if len(source) != count:
        raise InputError(f"{name} has {count} images but {len(source)} labels.")
    return source


def _checked(name: str, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The shape as N×H×W×C."""
    if 0 in shape:
        raise InputError(f"{name} is empty: its images have the shape {shape}.")
    if dtype != np.uint8:
        advice = (
            " If they are in [0, 1], store (images * 255).round().astype('uint8'). Rounding alters "
            "adversarial images, so give those to evaluation.evaluate in Python."
        )
        raise InputError(
            f"The images of {name} must be uint8, from 0 to 255, but are {dtype}."
            + (advice if dtype.kind == "f" else "")
        )
    if len(shape) == 3:
        return (*shape, 1)
    if len(shape) == 4 and shape[3] in (1, 3):
        return shape
    advice = " They seem to be channels-first: store images.transpose(0, 2, 3, 1)."
    raise InputError(
        f"The images of {name} must be N×H×W, or N×H×W×C with 1 or 3 channels, but have the "
        f"shape {shape}." + (advice if len(shape) == 4 and shape[1] in (1, 3) else "")
    )


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _whole(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        shape, _, dtype = _header(file)
        if math.prod(shape) * dtype.itemsize > _COMPRESSED_BYTES:
            raise ValueError(
                f"{member.filename} would take over {_COMPRESSED_BYTES >> 30} GiB of memory. "
                "Save it with numpy.savez, uncompressed and in C order, to read it from disk."
            )
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _names(array: np.ndarray) -> list[str]:
    return [x.decode() if isinstance(x, bytes) else str(x) for x in array.ravel().tolist()]


def _rows_on_disk(
    path: Path, member: zipfile.ZipInfo, header_bytes: int, shape: tuple[int, ...]
) -> Callable[[np.ndarray], np.ndarray]:
    file, size = File(path), math.prod(shape[1:])
    # A zip member follows a 30-byte header, which ends with the lengths of two more fields.
    lengths = struct.unpack("<HH", file.read(member.header_offset + 26, 4))
    start = member.header_offset + 30 + sum(lengths) + header_bytes

    def take(rows: np.ndarray) -> np.ndarray:
        data = bytearray().join(file.read(start + row * size, size) for row in rows.tolist())
        return np.frombuffer(data, np.uint8).reshape(len(rows), *shape[1:])

    return take
