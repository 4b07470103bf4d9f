"""The fixed pipeline that brings an image to a model's size."""

from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from .._errors import InputError, check_range, choose
from ._decode import UnreadableImage, load
from ._source import Source, spread

RESAMPLING = {method.name.lower(): method for method in Image.Resampling}
MAX_SIDE = 8192

_SMALL_SIDE = 256
_PROBES = 64
_MAX_ASPECT = 32


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Resize and centre crop, with Pillow, exactly as torchvision's `Resize` and `CenterCrop`.

    This is the pipeline of validation and evaluation. Checkpoints and reports record it.
    """

    size: tuple[int, int] | None = None
    """Height and width of the result. With None, images are taken as they are."""
    crop_fraction: float = 1.0
    """The shorter side is first resized to ⌊size / crop_fraction⌋."""
    interpolation: str = "bicubic"
    """bicubic, bilinear, nearest, lanczos, box or hamming."""
    squash: bool = False
    """Resize both sides, whatever that does to the aspect."""
    channels: int = 3
    """1 for grey or 3 for RGB. Images of the other kind are converted."""

    def __post_init__(self) -> None:
        if self.size is not None:
            size = (self.size, self.size) if isinstance(self.size, int) else tuple(self.size)
            if len(size) != 2:
                raise InputError(f"size must be a height and a width, but is {self.size}.")
            for side in size:
                check_range("size", side, at_least=1, at_most=MAX_SIDE)
            object.__setattr__(self, "size", size)
        check_range("crop_fraction", self.crop_fraction, at_least=0.1, at_most=1)
        choose("interpolation", self.interpolation, RESAMPLING)
        object.__setattr__(self, "interpolation", self.interpolation.lower())
        if self.channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, but is {self.channels}.")

    def __call__(self, image: Image.Image) -> Image.Image:
        image = with_channels(image, self.channels)
        if self.size is None:
            return image
        height, width = self.size
        tall, wide = int(height / self.crop_fraction), int(width / self.crop_fraction)
        if not self.squash:
            # Enlarging all of a long, thin image could take any amount of memory.
            longest = min(image.size) * _MAX_ASPECT * max(height, width) // min(height, width)
            image = _centre(image, min(image.height, longest), min(image.width, longest))
            if image.width * tall > image.height * wide:
                wide = tall * image.width // image.height
            else:
                tall = wide * image.height // image.width
        return _centre(image.resize((wide, tall), RESAMPLING[self.interpolation]), height, width)

    def __str__(self) -> str:
        colour = "grey" if self.channels == 1 else "RGB"
        if self.size is None:
            return f"{colour}, not resized"
        how = "squashed" if self.squash else "resized"
        return (
            f"{colour}, {how} ({self.interpolation}) and centre-cropped to "
            f"{self.size[0]}×{self.size[1]} (crop fraction {self.crop_fraction:g})"
        )


def default_preprocess(source: Source) -> Preprocess:
    """Keep the size of arrays, and of images that are small and all alike; else ImageNet's 224.

    Files are judged by an even sample of 64. If all of those are grey, so is the result.
    """
    shapes = sample_shapes(source)
    channels = max(shape[2] for shape in shapes)
    sizes = {shape[:2] for shape in shapes}
    if len(sizes) == 1 and (source.take is not None or max(*min(sizes)) <= _SMALL_SIDE):
        return Preprocess(size=min(sizes), channels=channels)
    return Preprocess(size=(224, 224), crop_fraction=0.875, channels=channels)


def sample_shapes(source: Source, count: int = _PROBES) -> list[tuple[int, int, int]]:
    """Height, width and channels of an even sample. Damaged images are left to the loader."""
    images = []
    for row in spread(len(source), count if source.take is None else 1).tolist():
        with suppress(UnreadableImage):
            images.append(_shape(load(source, row)))
    return images or [_shape(load(source, 0))]


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _shape(image: Image.Image) -> tuple[int, int, int]:
    return image.height, image.width, 1 if image.mode == "L" else 3


def _centre(image: Image.Image, height: int, width: int) -> Image.Image:
    if image.size == (width, height):
        return image
    top, left = round((image.height - height) / 2), round((image.width - width) / 2)
    return image.crop((left, top, left + width, top + height))
