"""From the bytes of an image file to 8-bit grey or RGB pixels."""

import io

import numpy as np
from PIL import Image, ImageOps

from .._support.errors import InputError
from ._reader import Pixels, Reader, as_image
from ._source import Source, where

MAX_PIXELS = 80_000_000
"""Larger images are refused from their header, before any decoding."""

PEAK = "16-bit peak"
"""In the `info` of an image that had 16 bits, its largest value."""

_COMMON = ("JPEG", "PNG")
# Pillow hands EPS to another program, and only recognises the others.
_UNREAD = frozenset({"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"})


class UnreadableImage(InputError):
    """An image that is missing, damaged or too large."""


def formats() -> list[str]:
    """The formats that Pillow decodes by itself, with any plugins that are installed."""
    Image.init()
    return [*_COMMON, *(name for name in Image.ID if name not in _UNREAD)]


def extensions() -> frozenset[str]:
    """Of those formats, in lower case and with no dot."""
    known = {*formats(), "MPO"}
    return frozenset(e[1:] for e, name in Image.registered_extensions().items() if name in known)


def is_image(path: str) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    try:
        Image.open(path, formats=formats()).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Each plugin fails in its own way on a file that is not its own.
        return False
    return True


def decode(data: bytes) -> Image.Image:
    """The image in mode "L" or "RGB", upright. The content decides the format, not the name."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=formats())
    except Image.UnidentifiedImageError:
        raise ValueError("it is in no format that Pillow reads") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
    check_pixels(*image.size)
    image.load()
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    return grey_or_rgb(image)


def grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        values = np.asarray(image).clip(0, 65535)
        grey = Image.fromarray((values >> 8).astype(np.uint8))
        grey.info[PEAK] = int(values.max())
        return grey
    image.info.pop("transparency", None)
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"at {width}×{height}, it is past the limit of {MAX_PIXELS:,} pixels")


def load(source: Source, row: int) -> Image.Image:
    """`source.read`, with any failure turned into an error that names the file."""
    return as_image(load_exactly(source, row))


def load_exactly(source: Source, row: int, seed: int | None = None) -> Pixels:
    """The same with floats left as they are, and with a seed for the source's own transforms."""
    read = source.read
    try:
        return read.pixels(row, seed) if isinstance(read, Reader) else read(row)
    except MemoryError:
        raise
    except Exception as error:
        raise UnreadableImage(
            f"Cannot read {where(source, row)}: {str(error).rstrip('.')}."
        ) from error
