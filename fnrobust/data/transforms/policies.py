"""RandAugment, AutoAugment and AugMix, on Pillow's operations.

timm's and torchvision's own classes draw from global generators, which threads would share. So
the draws are made here, from each example's generator, with those libraries' strengths.
"""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from .augment import Augment


class Style(NamedTuple):
    """An example's generator, and how its geometric operations resample and fill."""

    draw: Random
    resample: Image.Resampling
    fill: tuple[int, ...]


Policy = Callable[[Image.Image, Style], Image.Image]

_ENHANCERS = ("Color", "Contrast", "Brightness", "Sharpness")
_GEOMETRIC = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_AUGMIX = ("AutoContrast", "Equalize", "Posterize", "Solarize", *_ENHANCERS, *_GEOMETRIC)
_TIMM = (*_AUGMIX, "Invert", "SolarizeAdd")
_TORCHVISION = (*_AUGMIX, "Identity")


def make_policy(augment: Augment) -> Policy | None:
    family, _, variant = augment.policy.partition("-")
    if family == "none":
        return None
    if family == "autoaugment":
        from torchvision.transforms import AutoAugment, AutoAugmentPolicy

        return partial(_autoaugment, AutoAugment(AutoAugmentPolicy(variant)).policies)
    if family == "augmix":
        return partial(_augmix, 3 if augment.magnitude is None else augment.magnitude)
    return partial(_randaugment, augment, variant or "increasing")


def operate(image: Image.Image, name: str, level: float, scale: str, style: Style) -> Image.Image:
    """One operation at a level from 0 to 1.

    Args:
        scale: Whose strengths to use: "increasing", "original", "torchvision" or "augmix".
    """
    signed = style.draw.choice((level, -level))
    match name:
        case "Identity":
            return image
        case "AutoContrast":
            return ImageOps.autocontrast(image)
        case "Equalize":
            return ImageOps.equalize(image)
        case "Invert":
            return ImageOps.invert(image)
        case "Posterize":
            bits = {"original": int(4 * level), "torchvision": 8 - round(4 * level)}
            # Not Pillow's own, which refuses the 0 bits that timm's strongest level leaves.
            mask = 256 - 2 ** (8 - bits.get(scale, 4 - int(4 * level)))
            return image.point([value & mask for value in range(256)] * len(image.getbands()))
        case "Solarize":
            limit = int(256 * level)
            return ImageOps.solarize(image, limit if scale == "original" else 256 - limit)
        case "SolarizeAdd":
            table = [value + int(110 * level) if value < 128 else value for value in range(256)]
            return image.point(table * len(image.getbands()))
        case "Rotate":
            return image.rotate(30 * signed, style.resample, fillcolor=style.fill)
    if name in _ENHANCERS:
        factor = 0.1 + 1.8 * level if scale == "original" else 1 + 0.9 * signed
        return getattr(ImageEnhance, name)(image).enhance(factor)
    shift = signed * (0.3 if scale == "augmix" else 0.45)
    matrix = {
        "ShearX": (1, 0.3 * signed, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, 0.3 * signed, 1, 0),
        "TranslateX": (1, 0, shift * image.width, 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, shift * image.height),
    }[name]
    affine = Image.Transform.AFFINE
    return image.transform(image.size, affine, matrix, style.resample, fillcolor=style.fill)


def _randaugment(augment: Augment, scale: str, image: Image.Image, style: Style) -> Image.Image:
    """Cubuk et al. 2020. timm's form applies each operation half the time, at a noisy level."""
    draw = style.draw
    magnitude = 9 if augment.magnitude is None else augment.magnitude
    for _ in range(augment.operations):
        if scale == "torchvision":
            image = operate(image, draw.choice(_TORCHVISION), magnitude / 30, scale, style)
        elif draw.random() < 0.5:
            level = min(max(draw.gauss(magnitude, augment.magnitude_std), 0), 10) / 10
            image = operate(image, draw.choice(_TIMM), level, scale, style)
    return image


def _autoaugment(table: list, image: Image.Image, style: Style) -> Image.Image:
    """Cubuk et al. 2019, with torchvision's tables."""
    for name, probability, magnitude in style.draw.choice(table):
        if style.draw.random() < probability:
            image = operate(image, name, (magnitude or 0) / 9, "torchvision", style)
    return image


def _augmix(magnitude: float, image: Image.Image, style: Style) -> Image.Image:
    """Hendrycks et al. 2020: a random blend of the image and three chains of operations."""
    draw = style.draw
    weights, blend = [draw.expovariate(1) for _ in range(3)], draw.random()
    mixed = (1 - blend) * np.asarray(image, dtype=np.float32)
    for weight in weights:
        chain = image
        for name in draw.choices(_AUGMIX, k=draw.randint(1, 3)):
            chain = operate(chain, name, draw.uniform(0, magnitude) / 10, "augmix", style)
        mixed += blend * weight / sum(weights) * np.asarray(chain, dtype=np.float32)
    return Image.fromarray(mixed.round().astype(np.uint8))
