"""What happens to one training image on the host: its crop, and a policy for each view."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from .._reader import Pixels, as_image
from .augment import Augment, on_host
from .policies import Style, make_policy
from .preprocess import RESAMPLING, Preprocess, preprocessed, with_channels

Pipeline = Callable[[Pixels, int], Sequence[Image.Image | np.ndarray]]
"""From an image and its seed to its views. Resized crops and policies round floats to 8 bits."""


def pipeline(
    preprocess: Preprocess, augment: Augment, size: tuple[int, int], mean: Sequence[float] | None
) -> Pipeline:
    """The loader's share of `augment`, for images of `size`."""
    resizes = preprocess.size or augment.size or augment.min_size
    fit = replace(preprocess, size=size) if resizes else preprocess
    if not on_host(augment):
        return lambda image, _: [preprocessed(fit, image)] * augment.splits
    policy = make_policy(augment)
    colour = (0.0,) if augment.fill == "black" else tuple(mean or (0.5,))
    fill = tuple(round(255 * c) for c in np.broadcast_to(colour, preprocess.channels).tolist())

    def views(given: Pixels, seed: int) -> Sequence[Image.Image | np.ndarray]:
        draw = Random(seed % 2**64)
        method = augment.interpolation
        if method == "random":
            method = draw.choice(("bilinear", "bicubic"))
        image = with_channels(as_image(given), preprocess.channels)
        if augment.resized_crop:
            image = ImageOps.expand(image, augment.pad) if augment.pad else image
            pixels = _resize(image.crop(crop_box(*image.size, augment, draw)), size, method)
            if policy is None:
                return [pixels] * augment.splits
            image = as_image(pixels)
        else:
            image = fit(image)
            left, top = (draw.randint(-augment.pad, augment.pad) for _ in range(2))
            image = image.crop((left, top, left + image.width, top + image.height))
        assert policy is not None
        style = Style(draw, RESAMPLING[method], fill)
        if augment.splits == 1:
            return [policy(image, style)]
        return [image, *(policy(image, style) for _ in range(1, augment.splits))]

    return views


def crop_box(width: int, height: int, augment: Augment, draw: Random) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of a random resized crop (Szegedy et al. 2015)."""
    narrowest, widest = augment.crop_aspect
    for _ in range(10):
        area = width * height * draw.uniform(*augment.crop_area)
        aspect = math.exp(draw.uniform(math.log(narrowest), math.log(widest)))
        wide, tall = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < tall <= height:
            left, top = draw.randint(0, width - wide), draw.randint(0, height - tall)
            return left, top, left + wide, top + tall
    wide = min(width, max(round(height * widest), 1))
    tall = min(height, max(round(width / narrowest), 1))
    left, top = (width - wide) // 2, (height - tall) // 2
    return left, top, left + wide, top + tall


def _resize(image: Image.Image, size: tuple[int, int], method: str) -> np.ndarray:
    """H×W×C pixels. Torch's uint8 kernel is Pillow's filter with vector instructions."""
    x = torch.from_numpy(np.atleast_3d(np.array(image)))[None].permute(0, 3, 1, 2)
    return F.interpolate(x, size, mode=method, antialias=True)[0].permute(1, 2, 0).numpy()
