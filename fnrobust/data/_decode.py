"""From the bytes of an image file to 8-bit grey or RGB pixels."""

import io

import numpy as np
from PIL import Image, ImageOps

from .._errors import InputError
from ._source import Source

MAX_PIXELS = 80_000_000
"""Larger images are refused from their header, before any decoding."""

EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


class UnreadableImage(InputError):
    """An image that is missing, damaged or too large."""


def decode(data: bytes) -> Image.Image:
    """The image in mode "L" or "RGB", upright. The content decides the format, not the name."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
    check_pixels(*image.size)
    image.load()
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"at {width}×{height}, it is past the limit of {MAX_PIXELS:,} pixels")


def load(source: Source, row: int) -> Image.Image:
    """`source.read`, with any failure turned into an error that names the file."""
    try:
        return source.read(row)
    except MemoryError:
        raise
    except Exception as error:
        raise UnreadableImage(
            f"Cannot read {source.locate(row)} of {source.name}: {str(error).rstrip('.')}."
        ) from error
