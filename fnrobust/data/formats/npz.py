"""NumPy's files: an .npz of any size, or an .npy for each array."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .._names import SPLITS, split_in, words
from .._reader import DAMAGED, File, OfRows, stamp_of, stamp_of_options
from ..labels import NoLabels, nfc_text
from ..options import Ambiguous, ReadOptions, read_flag
from ..source import Openers, Source, only_file
from .arrays import array_source
from .columns import image_column, label_column

_IN_MEMORY_BYTES = 2**28
_COMPRESSED_BYTES = 2**33

# numpy.savez numbers the arrays that it is given no names for.
_IMAGES = ("images", "image", "x_adv", "x", "imgs", "img", "inputs", "data", "arr_0")
_LABELS = ("labels", "label", "y", "targets", "target")
_CLASSES = ("classes", "class_names", "label_names")


def npz_splits(paths: list[Path], options: ReadOptions) -> Openers:
    """The images and labels of a file, or of each split if their names are like `x_train`."""
    path = only_file(paths)
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {Path(member).stem: member for member in archive.namelist()}
    return splits_by_name(str(path), members, partial(_open_npz, path), options)


def npy_splits(paths: list[Path], options: ReadOptions) -> Openers:
    """Files such as `x_train.npy` and `y_train.npy`, which are mapped from disk."""
    if len(paths) == 1:
        raise InputError(f"{paths[0]} is one array. Name a folder with the images and the labels.")
    members = {path.stem: path for path in paths}
    return splits_by_name(str(paths[0].parent), members, _open_npy, options)


def splits_by_name(
    name: str, members: dict[str, Any], open_one: Callable[..., Source], options: ReadOptions
) -> Openers:
    """The splits among some arrays. `open_one` takes the images, labels, classes and options."""
    groups: dict[str, dict[str, Any]] = {"all": {}}
    for key, member in members.items():
        split = split_in(key)
        if split is None:
            groups["all"][key.lower()] = member
        else:  # `x_train` is the `x` of the split `train`.
            rest = "_".join(word for word in words(key) if word not in SPLITS)
            groups.setdefault(split, {})[rest] = member
    classes = next((groups["all"].pop(key) for key in _CLASSES if key in groups["all"]), None)
    found: Openers = {}
    errors = []
    for split, group in groups.items():
        try:
            images, labels = _roles(name, list(group), options)
        except InputError as error:
            errors.append(error)
        else:
            found[split] = partial(open_one, group[images], group[labels], classes, options)
    ambiguous = [error for error in errors if isinstance(error, Ambiguous)]
    if ambiguous:
        raise ambiguous[0]
    if not found:
        has_images = all(isinstance(error, NoLabels) for error in errors)
        kind = NoLabels if has_images else InputError
        raise kind(
            f"{name} must hold the arrays 'images' and 'labels', or 'x_train' and 'y_train', "
            f"but holds: {', '.join(members) or 'nothing'}. Name others as in "
            f"{read_flag('label', 'NAME')}, and likewise the image."
        )
    return {"all": found["all"]} if "all" in found else found


def _roles(name: str, keys: list[str], options: ReadOptions) -> tuple[str, str]:
    """The names of the images and of the labels, among those of one split's arrays."""
    images = image_column(name, keys, [keys.index(k) for k in _IMAGES if k in keys], options)
    if images is None:
        raise InputError(f"{name} has no images.")
    labels = label_column(name, keys, _LABELS, options)
    if labels is None and "arr_1" not in keys:
        raise NoLabels(f"{name} has no labels.")
    return keys[images], "arr_1" if labels is None else keys[labels]


def _open_npz(
    path: Path, images: str, labels: str, classes: str | None, options: ReadOptions
) -> Source:
    """Large uncompressed images stay on disk, and are read a few at a time."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        member = archive.getinfo(images)
        with archive.open(member) as file:
            shape, fortran, dtype = _header(file)
            header_bytes = file.tell()
        if dtype.hasobject:
            raise ValueError("its images are Python objects. Store one array of numbers")
        if member.file_size < header_bytes + math.prod(shape) * dtype.itemsize:
            raise ValueError("the images are cut short")
        plain = member.compress_type == zipfile.ZIP_STORED and not fortran
        if plain and member.file_size > _IN_MEMORY_BYTES:
            raw, stamps = _on_disk(File(path), member, header_bytes, shape, dtype, options)
        else:
            raw, stamps = _whole(archive, images).__getitem__, None
        names = _names(_whole(archive, classes)) if classes else None
        numbers = _whole(archive, labels)
        return array_source(str(path), shape, raw, numbers, names, options, stamps=stamps)


def _open_npy(images: Path, labels: Path, classes: Path | None, options: ReadOptions) -> Source:
    def load(path: Path) -> np.ndarray:
        with _reading(path):
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))

    def stamps(rows: np.ndarray) -> np.ndarray:
        of_files = rows.astype(np.uint64) + np.uint64(stamp_of(images.resolve()))
        return of_files ^ stamp_of_options(options)

    values, names = load(images), _names(load(classes)) if classes else None
    raw, numbers = values.__getitem__, load(labels).copy()
    return array_source(str(images), values.shape, raw, numbers, names, options, stamps=stamps)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGED as error:
        raise InputError(f"Cannot read {path} as an {path.suffix} file: {error}") from error


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _whole(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        shape, _, dtype = _header(file)
        if dtype.hasobject:
            raise ValueError(
                f"{member} is pickled, so reading it could run code. Save names with .astype(str)."
            )
        if math.prod(shape) * dtype.itemsize > _COMPRESSED_BYTES:
            raise ValueError(
                f"{member} would take over {_COMPRESSED_BYTES >> 30} GiB of memory. "
                "Save it with numpy.savez, uncompressed and in C order, to read it from disk."
            )
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _names(array: np.ndarray) -> list[str]:
    return [nfc_text(name) for name in array.ravel().tolist()]


def _on_disk(
    file: File,
    member: zipfile.ZipInfo,
    header_bytes: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    options: ReadOptions,
) -> tuple[OfRows, OfRows]:
    """Ways to read some rows, and to stamp them."""
    size = math.prod(shape[1:]) * dtype.itemsize
    # A zip member follows a 30-byte header, which ends with the lengths of two more fields.
    lengths = struct.unpack("<HH", file.read(member.header_offset + 26, 4))
    start = member.header_offset + 30 + sum(lengths) + header_bytes

    def raw(rows: np.ndarray) -> np.ndarray:
        data = bytearray().join(file.read(start + row * size, size) for row in rows.tolist())
        return np.frombuffer(data, dtype).reshape(len(rows), *shape[1:])

    def stamps(rows: np.ndarray) -> np.ndarray:
        of_file = (start + rows * size).astype(np.uint64) + np.uint64(file.stamp)
        return of_file ^ stamp_of_options(options)

    return raw, stamps
