"""ffcv's .beton files.

ffcv reads and writes the container. Its own loader is not used: its crops cannot be keyed by
example, its centre crop differs from torchvision's, and an error in it hangs the consumer.
"""

import io
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...errors import InputError, check_format, require
from ...files import atomic, write_text
from .._decode import check_pixels, decode, load
from .._reader import File, stored
from ..loading.workers import worker_count
from ..options import NO_OPTIONS, ReadOptions
from ..source import Found, Source, labelled, only
from ..transforms.preprocess import sample_shapes, with_channels

FORMAT_VERSION = 1
"""Of `NAME.beton.json`, which holds what the container has no place for."""

_JPEG, _RAW = 0, 1
_CHUNK = 256


def _ffcv() -> Any:
    threads = torch.get_num_threads()
    ffcv = require("ffcv", "ffcv")
    torch.set_num_threads(threads)  # Importing it sets that to 1.
    return ffcv


def _described(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def beton_splits(paths: list[Path], options: ReadOptions) -> Found:
    return {"all": partial(_open, only(paths), options)}


def _open(path: Path, options: ReadOptions) -> Source:
    """A file with an `RGBImageField` and an `IntField`, raw or JPEG, from any writer."""
    ffcv = _ffcv()
    try:
        reader = ffcv.reader.Reader(str(path))
        kinds = [type(field) for field in reader.handlers.values()]
        images, labels = (
            reader.metadata[f"f{kinds.index(kind)}"]
            for kind in (ffcv.fields.RGBImageField, ffcv.fields.IntField)
        )
        table = np.sort(reader.alloc_table, order="ptr")
        if not reader.num_samples == len(images) <= len(table):
            raise ValueError("it is cut short")
        sizes = table["size"][np.searchsorted(table["ptr"], images["data_ptr"])]
        described = _described(path)
        extra = json.loads(described.read_bytes()) if described.exists() else {}
    except (AssertionError, IndexError, KeyError, ValueError, OSError, MemoryError) as error:
        raise InputError(
            f"{path} is damaged, or not a .beton file of images and labels: {error}"
        ) from error
    check_format(described, extra.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    file, names = File(path), np.array([name.encode() for name in extra.pop("files", ())], "S")

    def read(i: int) -> Image.Image:
        mode, width, height, start = images[i].tolist()
        check_pixels(width, height)
        data = file.read(start, int(sizes[i]))
        if mode == _JPEG:
            image = decode(data, NO_OPTIONS)
        else:
            image = Image.frombytes("RGB", (width, height), data)
        return with_channels(image, extra.get("channels", 3))

    def locate(i: int) -> str:
        return names[i].decode() if len(names) else f"image {i}"

    # The description decides whether the images are grey.
    images_of = stored(read, lambda i: file.stamp + 4 * i + extra.get("channels", 3), NO_OPTIONS)
    return labelled(str(path), labels, extra.get("classes"), options, read=images_of, locate=locate)


def write_beton(
    source: Source,
    path: Path,
    *,
    max_side: int | None = None,
    jpeg_quality: int | None = None,
    progress: Callable[[int], object] = lambda done: None,
) -> None:
    """Write a source, losslessly unless shrunk or compressed. A failure leaves no file.

    ffcv's own driver waits for ever on a worker that fails, so its parts are driven from here.
    """
    ffcv = _ffcv()
    largest = 3 * max(height * width for height, width, _ in sample_shapes(source))
    page_size = max(1 << (8 * min(largest, 3 * (max_side or 2**16) ** 2)).bit_length(), 2**21)
    fields = {"image": ffcv.fields.RGBImageField(), "label": ffcv.fields.IntField()}
    with atomic(path) as partial_path:
        writer = ffcv.DatasetWriter(str(partial_path), fields, min(page_size, 2**29), 1)
        writer.num_samples = len(source)
        writer.prepare()
        try:
            rows = np.zeros(len(source), writer.metadata_type)
            rows["f1"] = source.labels
            memory = ffcv.memory_allocator.MemoryAllocator(
                str(partial_path), writer.data_region_start, writer.page_size
            )
            with memory:
                for i, (size, data) in enumerate(_encoded(source, max_side, jpeg_quality)):
                    if len(data) > writer.page_size:
                        raise InputError(
                            f"{source.locate(i)} is far larger than the other images. Shrink "
                            "them with --max-side."
                        )
                    memory.set_current_sample(i)
                    start, room = memory.malloc(len(data))
                    room[:] = np.frombuffer(data, np.uint8)
                    rows["f0"][i] = (_RAW if jpeg_quality is None else _JPEG, *size, start)
                    progress(i + 1)
            writer.metadata_sm.buf[: rows.nbytes] = rows.tobytes()
            writer.finalize(memory.allocations)
        finally:
            writer.metadata_sm.close()
            writer.metadata_sm.unlink()
        is_plain = not source.named and source.classes[0] == "0"
        extra = {
            "format_version": FORMAT_VERSION,
            "classes": None if is_plain else source.classes,
            "channels": max(shape[2] for shape in sample_shapes(source)),
            "files": [] if source.take else [source.locate(i) for i in range(len(source))],
        }
        write_text(_described(path), json.dumps(extra))


def _encoded(
    source: Source, max_side: int | None, quality: int | None
) -> Iterator[tuple[tuple[int, int], bytes]]:
    with ThreadPoolExecutor(worker_count(None)) as pool:
        for first in range(0, len(source), _CHUNK):
            rows = range(first, min(first + _CHUNK, len(source)))
            yield from pool.map(partial(_encode, source, max_side, quality), rows)


def _encode(
    source: Source, max_side: int | None, quality: int | None, row: int
) -> tuple[tuple[int, int], bytes]:
    image = load(source, row).convert("RGB")
    if max_side is not None:
        image.thumbnail((max_side, max_side), Image.Resampling.BICUBIC, reducing_gap=None)
    if max(image.size) >= 2**16:
        raise InputError(f"{source.locate(row)} has a side past ffcv's limit of 65,535 pixels.")
    if quality is None:
        return image.size, image.tobytes()
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return image.size, file.getvalue()
