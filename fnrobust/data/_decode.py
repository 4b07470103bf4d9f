"""From the bytes of an image file to 8-bit grey or RGB pixels."""

import io
import re
from contextlib import suppress

import numpy as np
from PIL import Image, ImageFile, ImageOps

from ..errors import InputError
from ._reader import Pixels, Reader, as_image
from .limit import evenly_spaced
from .options import NO_OPTIONS, Ambiguous, ReadOptions, read_flag
from .source import Source, where

MAX_PIXELS = 80_000_000
"""Larger images are refused from their header, before any decoding."""

PEAK = "16-bit peak"
"""In the `info` of an image that had 16 bits, its largest value, if nobody said which is white."""

_LEAST_PEAK = 2**14
_DEEP_COLOUR = re.compile(r"(RGB[AX]?);16([BLN])")
"""How Pillow names the layouts of colours that have 16 bits. It keeps the top 8."""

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


def decode(data: bytes, options: ReadOptions) -> Image.Image:
    """The image in mode "L" or "RGB", upright. The content decides the format, not the name."""
    opened = _opened(data)
    if _deep_colour(opened) is None or options.guess:
        return grey_or_rgb(_upright(opened), options)
    image = grey_or_rgb(_upright(opened), NO_OPTIONS)
    top = np.asarray(image).astype(np.uint16) << 8
    if options.get("pixel_max") is None:
        image.info[PEAK] = int(top.max()) + 255
        return image
    return _in_8_bits(top + _low_bytes(data), options)


def grey_or_rgb(image: Image.Image, options: ReadOptions) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _in_8_bits(np.asarray(image), options)  # Pillow would clip the values at 255.
    if image.mode not in ("L", "RGB"):
        image.info.pop("transparency", None)
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    is_dim = options.given.get("pixel_max", 255) < 255
    return _in_8_bits(np.asarray(image), options) if is_dim else image


def check_depth(source: Source) -> None:
    """Refuse images of 16 bits that use so little of their range that they would be black."""

    def peaks(count: int) -> list[int]:
        found = []
        for row in evenly_spaced(len(source), count).tolist():
            with suppress(UnreadableImage):
                found.append(load(source, row).info.get(PEAK))
        return [peak for peak in found if peak is not None]

    has_16_bits = bool(peaks(8))
    if has_16_bits:
        check_peak(source.name, max(peaks(64), default=_LEAST_PEAK))


def check_peak(name: str, peak: int) -> None:
    """Refuse 16-bit images whose brightest value is under a quarter of the range."""
    if peak < _LEAST_PEAK:
        bits = max(peak.bit_length(), 1)
        raise Ambiguous(
            f"The 16-bit images of {name} reach only {peak:,} of 65,535 in a sample. If they hold "
            f"{bits}-bit values, give {read_flag('pixel_max', 2**bits - 1)}. If they are meant "
            "to be nearly black, give pixel_max=65535."
        )


def _opened(data: bytes) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(data), formats=formats())
    except Image.UnidentifiedImageError:
        raise ValueError("it is in no format that Pillow reads") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
    check_pixels(*image.size)
    return image


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _deep_colour(image: ImageFile.ImageFile) -> re.Match[str] | None:
    """The layout of an image that is not loaded yet, if its colours have 16 bits."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments = image.tile[0].args
    return _DEEP_COLOUR.fullmatch(str(arguments[0] if isinstance(arguments, tuple) else arguments))


def _low_bytes(data: bytes) -> np.ndarray:
    """Of 16-bit colours. They are the top bytes of the opposite byte order."""
    image = _opened(data)
    layout = _deep_colour(image)
    assert layout is not None
    opposite = f"{layout[1]};16{'L' if layout[2] == 'B' else 'B'}"
    image.tile = [
        tile._replace(args=(opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite)
        for tile in image.tile
    ]
    return np.asarray(_upright(image))[..., :3]


def _in_8_bits(values: np.ndarray, options: ReadOptions) -> Image.Image:
    """Scale values from 0 to `pixel_max`, by default 65,535, to an image of 8 bits."""
    white = options.get("pixel_max")
    if white is None and values.dtype.kind == "f":
        raise ValueError(
            f"its pixels are floats. Give the value of white, as in {read_flag('pixel_max', 1)}"
        )
    if options.guess and white is None:
        return Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    low, high = values.min(), values.max()
    is_in_range = low >= 0 and high <= (white or 65535)  # False for NaN too.
    if not is_in_range:
        raise ValueError(
            f"its pixels run from {low} to {high}, and not from 0 to the pixel_max of "
            f"{white or 65535}"
        )
    if white not in (None, 65535):
        return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    image = Image.fromarray((values.astype(np.uint16) >> 8).astype(np.uint8))
    if white is None:
        image.info[PEAK] = int(high)
    return image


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
