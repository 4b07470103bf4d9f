"""What a source holds, whatever its place, its format and the names of its files."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock

from ..files import atomic, cache_folder, short_digest
from ._decode import UnreadableImage, load, load_exactly
from ._reader import DAMAGED, identity
from .limit import evenly_spaced
from .loading.workers import in_chunks
from .source import Source, reader_of

log = logging.getLogger("fnrobust")

_CACHE_VERSION = 1
_SLOW_IMAGES = 200_000


def identities(source: Source) -> np.ndarray:
    """A 64-bit hash of each image's pixels, or 0 for one that cannot be read.

    An image keeps its identity when it is renamed, moved or stored losslessly in another format,
    and when others are added. The first call reads every image. Those in files are cached, and
    are read again only when the file's size or times have changed.
    """
    reader, rows = reader_of(source), np.arange(len(source))
    if reader.identities is not None:
        return reader.identities(rows)
    if reader.stamps is None:
        return _computed(source, rows)
    stamps = reader.stamps(rows)
    key = json.dumps([_CACHE_VERSION, PIL.__version__, source.name]).encode()
    path = cache_folder() / "identities" / f"{short_digest(key)}.npz"
    with _locked(path):
        old_stamps, old = _read_cache(path)
        found = _look_up(stamps, old_stamps, old)
        missing = np.flatnonzero(found == 0)
        if len(missing) > _SLOW_IMAGES:
            message = "Reading %s images of %s to identify them. Later runs reuse the result."
            log.warning(message, f"{len(missing):,}", source.name)
        found[missing] = _computed(source, missing)
        new = missing[found[missing] != 0]
        if len(new):
            all_stamps = np.concatenate([stamps[new], old_stamps])
            _write_cache(path, all_stamps, np.concatenate([found[new], old]))
    return found


def digest(source: Source) -> str:
    """A SHA-256 of the class names, and of every label and image, in their order.

    For a Dataset or an iterable whose images cannot be repeated, it covers only the class names
    and the number of images.
    """
    whole = hashlib.sha256(json.dumps([source.classes, len(source)]).encode())
    if reader_of(source).repeatable:
        whole.update(np.ascontiguousarray(source.labels, dtype="<i4").data)
        whole.update(np.ascontiguousarray(identities(source), dtype="<u8").data)
    return whole.hexdigest()


def fingerprint(source: Source, *, images: int | None = 64) -> str:
    """A SHA-256 of the labels, the class names and the pixels of an even sample of `images`.

    With None it covers every image. It does not depend on where or in which format they lie.
    Checkpoints record it, to know their data again. To notice any change, use `digest`.
    """
    sample = hashlib.sha256(json.dumps(source.classes).encode())
    sample.update(np.ascontiguousarray(source.labels, dtype="<i4").data)
    for row in evenly_spaced(len(source), images or len(source)).tolist():
        with suppress(UnreadableImage):
            image = load(source, row)
            sample.update(f"{row} {image.size}".encode() + image.convert("RGB").tobytes())
    return sample.hexdigest()


def _computed(source: Source, rows: np.ndarray) -> np.ndarray:
    return np.array(in_chunks(partial(_of_rows, source), rows, reader_of(source)), np.uint64)


def _of_rows(source: Source, rows: np.ndarray) -> list[int]:
    if source.take is not None:
        return [identity(values) for values in source.take(rows)]
    found = [0] * len(rows)
    for i, row in enumerate(rows.tolist()):
        with suppress(UnreadableImage):
            found[i] = identity(load_exactly(source, row))
    return found


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Let one process of a run do the reading. Without a cache, each is only slower."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def _read_cache(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Stamps in rising order, and their images' identities."""
    with suppress(*DAMAGED, TypeError), np.load(path) as saved:
        return saved["stamps"], saved["identities"]
    return np.empty(0, np.uint64), np.empty(0, np.uint64)


def _write_cache(path: Path, stamps: np.ndarray, identities: np.ndarray) -> None:
    """Of a stamp that comes twice, the first is kept."""
    rising, first = np.unique(stamps, return_index=True)
    with suppress(OSError), atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, stamps=rising, identities=identities[first])


def _look_up(stamps: np.ndarray, cached_stamps: np.ndarray, cached: np.ndarray) -> np.ndarray:
    """The cached identity for each stamp, or 0 where there is none."""
    if len(cached) == 0:
        return np.zeros(len(stamps), np.uint64)
    places = np.searchsorted(cached_stamps, stamps).clip(max=len(cached) - 1)
    return np.where(cached_stamps[places] == stamps, cached[places], np.uint64(0))
