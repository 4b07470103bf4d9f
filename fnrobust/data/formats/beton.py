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
from .._reader import File, encoded_reader
from ..loading.workers import worker_count
from ..options import NO_OPTIONS, ReadOptions
from ..source import Openers, Source, labelled, only_file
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


def _description_path(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def beton_splits(paths: list[Path], options: ReadOptions) -> Openers:
    return {"all": partial(_open, only_file(paths), options)}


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
        if len(images) != reader.num_samples or len(table) < len(images):
            raise ValueError("it is cut short")
        sizes = table["size"][np.searchsorted(table["ptr"], images["data_ptr"])]
        described = _description_path(path)
        description = json.loads(described.read_bytes()) if described.exists() else {}
    except (AssertionError, IndexError, KeyError, ValueError, OSError, MemoryError) as error:
        raise InputError(
            f"{path} is damaged, or not a .beton file of images and labels: {error}"
        ) from error
    check_format(described, description.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    file = File(path)
    names = np.array([name.encode() for name in description.pop("files", ())], "S")
    channels = description.get("channels", 3)

    def read(i: int) -> Image.Image:
        mode, width, height, start = images[i].tolist()
        check_pixels(width, height)
        data = file.read(start, int(sizes[i]))
        if mode == _JPEG:
            image = decode(data, NO_OPTIONS)
        else:
            image = Image.frombytes("RGB", (width, height), data)
        return with_channels(image, channels)

    def locate(i: int) -> str:
        return names[i].decode() if len(names) else f"image {i}"

    def stamp(i: int) -> int:
        return file.stamp + 4 * i + channels  # The description decides whether an image is grey.

    images_of = encoded_reader(read, stamp, NO_OPTIONS)
    return labelled(
        str(path), labels, description.get("classes"), options, read=images_of, locate=locate
    )


def write_beton(
    source: Source,
    path: Path,
    *,
    max_side: int | None = None,
    jpeg_quality: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write a source, losslessly unless shrunk or compressed. A failure leaves no file.

    ffcv's own driver waits for ever on a worker that fails, so its parts are driven from here.

    Args:
        progress: Called after each image with the images done and their total.
    """
    ffcv = _ffcv()
    fields = {"image": ffcv.fields.RGBImageField(), "label": ffcv.fields.IntField()}
    mode = _RAW if jpeg_quality is None else _JPEG
    with atomic(path) as partial_path:
        writer = ffcv.DatasetWriter(str(partial_path), fields, _page_size(source, max_side), 1)
        writer.num_samples = len(source)
        writer.prepare()
        try:
            rows = np.zeros(len(source), writer.metadata_type)  # f0 is the image, f1 the label.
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
                    rows["f0"][i] = (mode, *size, start)
                    if progress is not None:
                        progress(i + 1, len(source))
            writer.metadata_sm.buf[: rows.nbytes] = rows.tobytes()
            writer.finalize(memory.allocations)
        finally:
            writer.metadata_sm.close()
            writer.metadata_sm.unlink()
        write_text(_description_path(path), json.dumps(_description(source)))


def _page_size(source: Source, max_side: int | None) -> int:
    """An image must fit in a page: a power of two with room for eight of the largest sampled."""
    pixels = max(height * width for height, width, _ in sample_shapes(source))
    if max_side is not None:
        pixels = min(pixels, max_side**2)
    size = 2 ** (8 * 3 * pixels).bit_length()
    return min(max(size, 2**21), 2**29)


def _description(source: Source) -> dict[str, Any]:
    has_only_numbers = not source.named and source.classes[0] == "0"
    return {
        "format_version": FORMAT_VERSION,
        "classes": None if has_only_numbers else source.classes,
        "channels": max(channels for _, _, channels in sample_shapes(source)),
        "files": [] if source.take else [source.locate(i) for i in range(len(source))],
    }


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
