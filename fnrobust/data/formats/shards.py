"""WebDataset shards. They are indexed once, so that examples can be read in any order."""

import json
import tarfile
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...errors import InputError, require
from ...files import atomic, cache_folder, short_digest
from .._decode import decode, extensions
from .._reader import DAMAGED, File, encoded_reader
from ..options import ReadOptions
from ..source import Openers, Source, labelled, read_lines

_LABELS = ("cls", "cls2", "class", "label", "index")
_OPEN_FILES = 256


def expand(pattern: str) -> list[Path]:
    """The files of a pattern such as `train-{0000..0146}.tar`."""
    names = require("webdataset.shardlists", "webdataset").expand_urls(pattern)
    if missing := next((name for name in names if not Path(name).is_file()), None):
        raise InputError(f"There is no data at {missing}.")
    return [Path(name) for name in names]


def shard_splits(paths: list[Path], options: ReadOptions) -> Openers:
    return {"all": partial(_open, paths, options)}


def _open(paths: list[Path], options: ReadOptions) -> Source:
    """Shards whose samples have an image and a class number. `classes.txt` may name the classes."""
    indexes = [_cached_index(path) for path in paths]
    shard = np.repeat(np.arange(len(paths)), [len(rows) for rows, _ in indexes])
    offsets, sizes, labels = np.concatenate([rows for rows, _ in indexes]).T
    names = np.concatenate([names for _, names in indexes])
    opened = lru_cache(_OPEN_FILES)(File)

    def read(i: int) -> Image.Image:
        return decode(opened(paths[shard[i]]).read(int(offsets[i]), int(sizes[i])), options)

    def stamp(i: int) -> int:
        return opened(paths[shard[i]]).stamp + int(offsets[i])

    listed = paths[0].with_name("classes.txt")
    return labelled(
        str(paths[0] if len(paths) == 1 else paths[0].parent),
        labels,
        read_lines(listed) if listed.exists() else None,
        options,
        read=encoded_reader(read, stamp, options),
        locate=lambda i: f"{paths[shard[i]].name}/{names[i].decode()}",
    )


def _cached_index(path: Path) -> tuple[np.ndarray, np.ndarray]:
    status = path.stat()
    version = json.dumps([str(path.resolve()), status.st_size, status.st_mtime_ns])
    cached = cache_folder() / "shards" / f"{short_digest(version.encode())}.npz"
    with suppress(*DAMAGED), np.load(cached) as saved:
        return saved["rows"], saved["names"]
    try:
        rows, names = _index(path)
    except (tarfile.TarError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} as an uncompressed WebDataset shard: {error}"
        ) from error
    with suppress(OSError):  # Without the cache, the next run only starts more slowly.
        cached.parent.mkdir(parents=True, exist_ok=True)
        with atomic(cached) as temporary, temporary.open("wb") as file:
            np.savez(file, rows=rows, names=names)
    return rows, names


def _index(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's offset, size and label, and its image's name."""
    split_name = require("webdataset.tariterators", "webdataset").base_plus_ext
    samples: dict[str, dict[str, Any]] = {}
    of_images = extensions()
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            key, extension = split_name(member.name)
            if not member.isfile() or key is None or Path(member.name).name.startswith((".", "__")):
                continue
            sample = samples.setdefault(key, {})
            kind = extension.lower().rpartition(".")[2]
            if kind in of_images:
                sample.setdefault("image", member)
            elif kind in (*_LABELS, "json") and (file := archive.extractfile(member)):
                value = json.loads(file.read())
                if isinstance(value, dict):
                    value = next((value[name] for name in _LABELS if name in value), None)
                if value is not None:
                    sample["label"] = int(value)
        # An archive ends in blocks of zeros. One that was cut between two files has none.
        if archive.offset + tarfile.BLOCKSIZE > path.stat().st_size:
            raise ValueError("it is cut short")
    for key, sample in samples.items():
        if len(sample) == 1:
            raise ValueError(f"{key} needs both an image and a class number, such as {key}.cls")
    whole = [sample for sample in samples.values() if sample]
    rows = [(s["image"].offset_data, s["image"].size, s["label"]) for s in whole]
    names = [s["image"].name.encode(errors="replace") for s in whole]
    return np.array(rows, np.int64).reshape(-1, 3), np.array(names, "S")
