"""Finding out what an image processor of transformers does, by giving it images.

Its settings only suggest candidates, since each kind of processor reads them in its own way.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from ._base import ModelDefaults, crop_ratio

_COLOUR = (51, 102, 204)
_SHAPES = ((1.0, 1.0), (0.71, 1.13), (1.57, 0.83), (1.31, 1.43), (0.3, 2.1))
"""The heights and widths of the textured images, as multiples of the model's size."""

_ROUNDING = 2.5 / 255  # A processor with no Pillow backend rounds in another way.


def measure_processor(processor: Any, from_config: ModelDefaults) -> ModelDefaults:
    """The defaults, with the processor's normalisation and its way of resizing."""
    if from_config.channels == 1:
        with suppress(Exception):  # The processor of a grey model may still be one for RGB.
            return _measured(processor, from_config)
    for_rgb = _measured(processor, from_config._replace(channels=3))
    return for_rgb._replace(channels=from_config.channels)


def _measured(processor: Any, defaults: ModelDefaults) -> ModelDefaults:
    if getattr(processor, "do_normalize", False):
        mean, std = (
            tuple(np.broadcast_to(np.array(values, float), defaults.channels).tolist())
            for values in (processor.image_mean, processor.image_std)
        )
        defaults = defaults._replace(mean=mean, std=std)
    # Resizing leaves an image of one colour as it is, so any change is one of the colours.
    flat = np.full((64, 96, defaults.channels), _COLOUR[: defaults.channels], np.uint8)
    processed = _processed(processor, defaults, flat)
    if processed.shape[2] != defaults.channels or np.abs(processed - flat[0, 0] / 255).max() > 1e-3:
        raise ValueError(
            "it does more than resize, crop and normalise. Write a FILE.py:FACTORY that wraps "
            "the model."
        )
    # Textured images then show which way of resizing and cropping gives the processor's pixels.
    size = (processed.shape[0], processed.shape[1])
    probes = [_texture(defaults.channels, max(size), shape) for shape in _SHAPES]
    with suppress(Exception):  # A processor that fails on some shapes is not one to follow.
        interpolation = Image.Resampling(int(processor.resample)).name.lower()
        defaults = defaults._replace(interpolation=interpolation)
        results = [_processed(processor, defaults, probe) for probe in probes]
        for candidate in (
            defaults._replace(crop_mode="none"),
            *_candidates(processor, defaults, size),
        ):
            fitted = (_fitted(candidate, probe) for probe in probes)
            if all(map(_agree, fitted, results)):
                return candidate
    return defaults._replace(size=(size[0], size[0]), crop_mode="other")


def _candidates(
    processor: Any, defaults: ModelDefaults, size: tuple[int, int]
) -> Iterator[ModelDefaults]:
    """Each way of resizing and cropping to `size` that the processor's settings could mean."""
    sides = dict(processor.size)
    side = sides.get("shortest_edge") or sides["height"]
    crop_share = getattr(processor, "crop_pct", None) or 1
    for resized in (side, int(side / crop_share), int(256 / 224 * side)):  # The last is LeViT's.
        if resized >= size[0]:
            for mode in ("center-floor", "squash"):
                yield defaults._replace(
                    size=size, crop_ratio=crop_ratio(size[0], resized), crop_mode=mode
                )


def _texture(channels: int, side: int, shape: tuple[float, float]) -> np.ndarray:
    """Noise, in which a shift by one pixel shows. It is grey enough that no filter overshoots."""
    height, width = (max(round(side * each), 2) for each in shape)
    return np.random.default_rng(0).integers(64, 192, (height, width, channels), np.uint8)


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def _processed(processor: Any, defaults: ModelDefaults, pixels: np.ndarray) -> np.ndarray:
    """What the processor makes of an image, as H×W×C, with the normalisation undone."""
    values = processor(images=_image(pixels), return_tensors="pt")["pixel_values"][0]
    return values.permute(1, 2, 0).double().numpy() * (defaults.std or 1) + (defaults.mean or 0)


def _fitted(defaults: ModelDefaults, pixels: np.ndarray) -> np.ndarray:
    """What `data.Preprocess` makes of an image, with these settings."""
    if defaults.crop_mode == "none":
        return pixels / 255
    image, (height, width) = _image(pixels), defaults.size
    tall, wide = int(height / defaults.crop_ratio), int(width / defaults.crop_ratio)
    if defaults.crop_mode == "squash":
        top, left = round((tall - height) / 2), round((wide - width) / 2)
    else:
        if image.width * tall > image.height * wide:
            wide = tall * image.width // image.height
        else:
            tall = wide * image.height // image.width
        top, left = (tall - height) // 2, (wide - width) // 2
    image = image.resize((wide, tall), Image.Resampling[defaults.interpolation.upper()])
    return np.atleast_3d(np.asarray(image))[top : top + height, left : left + width] / 255


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= _ROUNDING)
