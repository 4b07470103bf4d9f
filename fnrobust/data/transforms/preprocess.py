"""The fixed pipeline that brings an image to a model's size."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ...errors import InputError, check_range, choose
from .._decode import UnreadableImage, load
from .._reader import Pixels, as_image, is_float
from ..limit import evenly_spaced
from ..source import Source, reader_of, sample_of

RESAMPLING = {method.name.lower(): method for method in Image.Resampling}
MAX_SIDE = 8192

_SMALL_SIDE = 256
_PROBES = 64
_MAX_ASPECT = 32
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Resize and centre crop, with Pillow, exactly as torchvision's `Resize` and `CenterCrop`.

    This is the pipeline of validation and evaluation. Checkpoints and reports record it.
    """

    size: tuple[int, int] | None = None
    """Height and width of the result. With None, images are taken as they are."""
    crop_fraction: float = 1.0
    """The shorter side is first resized to ⌊size / crop_fraction⌋. Above 1 that is less than
    the size, and the rest is black, as in timm."""
    interpolation: str = "bicubic"
    """bicubic, bilinear, nearest, lanczos, box or hamming."""
    squash: bool = False
    """Resize both sides, whatever that does to the aspect."""
    channels: int = 3
    """1 for grey or 3 for RGB. Images of the other kind are converted."""
    border: bool = False
    """Resize the longer side instead, and pad the shorter one with `fill`, as timm's "border"."""
    fill: tuple[float, ...] = (0.0,)
    """The border's colour in [0, 1]: one value, or one for each channel."""
    round_down: bool = False
    """Round the crop's corner down, as transformers does, and not to the nearest even pixel."""

    def __post_init__(self) -> None:
        if self.size is not None:
            size = (self.size, self.size) if isinstance(self.size, int) else tuple(self.size)
            if len(size) != 2:
                raise InputError(f"size must be a height and a width, but is {self.size}.")
            for side in size:
                check_range("size", side, at_least=1, at_most=MAX_SIDE)
            object.__setattr__(self, "size", size)
        check_range("crop_fraction", self.crop_fraction, at_least=0.1, at_most=2)
        choose("interpolation", self.interpolation, RESAMPLING)
        object.__setattr__(self, "interpolation", self.interpolation.lower())
        if self.channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, but is {self.channels}.")
        if self.squash and self.border:
            raise InputError("squash and border are two ways to resize. Choose one.")
        object.__setattr__(self, "fill", tuple(self.fill))
        if len(self.fill) not in (1, 3) or not all(0 <= value <= 1 for value in self.fill):
            raise InputError(f"fill must be one or three values in [0, 1], but is {self.fill}.")

    def __call__(self, image: Image.Image) -> Image.Image:
        fill = tuple(round(255 * value) for value in _fill(self))
        return _fitted(self, with_channels(image, self.channels), fill)

    def __str__(self) -> str:
        colour = "grey" if self.channels == 1 else "RGB"
        if self.size is None:
            return f"{colour}, not resized"
        ways = {"squash": "squashed", "border": "fitted in a border"}
        how = ways.get(crop_mode_of(self), "resized")
        return (
            f"{colour}, {how} ({self.interpolation}) and centre-cropped to "
            f"{self.size[0]}×{self.size[1]} (crop fraction {self.crop_fraction:g})"
        )


def preprocessed(preprocess: Preprocess, pixels: Pixels) -> Pixels:
    """`preprocess(pixels)`, also for floats, which are not rounded on the way."""
    if isinstance(pixels, np.ndarray) and _leaves_alone(preprocess, pixels.shape):
        return pixels
    if isinstance(pixels, Image.Image) or not is_float(pixels):
        return preprocess(as_image(pixels))
    if pixels.shape[2] != preprocess.channels:
        pixels = pixels.repeat(3, 2) if pixels.shape[2] == 1 else (pixels @ _LUMA)[..., None]
    planes = [
        _fitted(preprocess, Image.fromarray(pixels[..., channel]), fill)
        for channel, fill in enumerate(_fill(preprocess))
    ]
    return np.stack([np.asarray(plane) for plane in planes], 2).clip(0, 1)


def crop_options(crop_mode: str, mean: tuple[float, ...] | None) -> dict[str, Any]:
    """The fields of `Preprocess` for a crop mode. The border has the mean colour, as in timm."""
    modes: dict[str, dict[str, Any]] = {
        "center": {},
        "center-floor": {"round_down": True},
        "squash": {"squash": True},
        "border": {"border": True, "fill": tuple(mean or (0.0,))},
    }
    return modes.get(crop_mode, {})  # timm too crops the centre under any other name.


def crop_mode_of(preprocess: Preprocess) -> str:
    """The inverse of `crop_options`."""
    if preprocess.border:
        return "border"
    if preprocess.squash:
        return "squash"
    return "center-floor" if preprocess.round_down else "center"


def default_preprocess(source: Source) -> Preprocess:
    """Keep the size of arrays, and of small images that mostly share one; else ImageNet's 224.

    Files are judged by an even sample of 64. If over nine tenths are grey, so is the result.
    """
    shapes = sample_shapes(source)
    grey = sum(channels == 1 for _, _, channels in shapes)
    channels = 1 if 10 * grey > 9 * len(shapes) else 3
    size = usual_size(shapes)
    prepared = source.take is not None or reader_of(source).prepared
    if size is not None and (prepared or max(size) <= _SMALL_SIDE):
        return Preprocess(size=size, channels=channels)
    return Preprocess(size=(224, 224), crop_fraction=0.875, channels=channels)


def usual_size(shapes: list[tuple[int, int, int]]) -> tuple[int, int] | None:
    """The height and width of over half of the images, so that a few odd files decide nothing."""
    ((size, count),) = Counter(shape[:2] for shape in shapes).most_common(1)
    return size if 2 * count > len(shapes) else None


def sample_shapes(source: Source, count: int = _PROBES) -> list[tuple[int, int, int]]:
    """Height, width and channels of an even sample. Damaged images are left to the loader."""
    source = sample_of(source)
    images = []
    for row in evenly_spaced(len(source), count if source.take is None else 1).tolist():
        with suppress(UnreadableImage):
            images.append(_shape(load(source, row)))
    return images or [_shape(load(source, 0))]


def size_of(source: Source, preprocess: Preprocess) -> tuple[int, int]:
    """Height and width after `preprocess`."""
    return preprocess.size or sample_shapes(source, 1)[0][:2]


def is_ready(source: Source, preprocess: Preprocess, size: tuple[int, int]) -> bool:
    """Whether a source is an array that `preprocess` would leave as it is, at `size`."""
    crops = preprocess.size is not None and preprocess.crop_fraction != 1
    if source.take is None or crops:
        return False
    return sample_shapes(source) == [(*size, preprocess.channels)]


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _shape(image: Image.Image) -> tuple[int, int, int]:
    return image.height, image.width, 1 if image.mode == "L" else 3


def _leaves_alone(preprocess: Preprocess, shape: tuple[int, ...]) -> bool:
    fits = preprocess.size == shape[:2] and preprocess.crop_fraction == 1
    return shape[2] == preprocess.channels and (preprocess.size is None or fits)


def _fill(preprocess: Preprocess) -> tuple[float, ...]:
    """The border's value in each channel."""
    fill, channels = preprocess.fill, preprocess.channels
    return fill if len(fill) == channels else (sum(fill) / len(fill),) * channels


def _fitted(preprocess: Preprocess, image: Image.Image, fill: Any) -> Image.Image:
    if preprocess.size is None:
        return image
    (height, width), resampling = preprocess.size, RESAMPLING[preprocess.interpolation]
    tall, wide = (max(int(side / preprocess.crop_fraction), 1) for side in preprocess.size)
    if preprocess.border:
        ratio = max(image.height / tall, image.width / wide)
        wide, tall = (max(round(side / ratio), 1) for side in image.size)
        canvas = Image.new(image.mode, (max(wide, width), max(tall, height)), fill)
        corner = (canvas.width - wide) // 2, (canvas.height - tall) // 2
        canvas.paste(image.resize((wide, tall), resampling), corner)
        return _centre(canvas, height, width)
    if not preprocess.squash:
        # Enlarging all of a long, thin image could take any amount of memory.
        longest = min(image.size) * _MAX_ASPECT * max(height, width) // min(height, width)
        image = _centre(image, min(image.height, longest), min(image.width, longest))
        if image.width * tall > image.height * wide:
            wide = tall * image.width // image.height
        else:
            tall = wide * image.height // image.width
    return _centre(image.resize((wide, tall), resampling), height, width, preprocess.round_down)


def _centre(image: Image.Image, height: int, width: int, round_down: bool = False) -> Image.Image:
    if image.size == (width, height):
        return image
    margins = image.height - height, image.width - width
    top, left = (_start(margin, round_down) for margin in margins)
    return image.crop((left, top, left + width, top + height))


def _start(margin: int, round_down: bool) -> int:
    """Where a centre crop begins. Before the image, Pillow fills it with black."""
    if round_down:
        return margin // 2
    return round(margin / 2) if margin >= 0 else -(-margin // 2)
