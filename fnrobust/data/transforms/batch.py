"""The augmentation that runs on a whole batch, on its device, as a pure function of a key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import random
from ...tree import Scalar
from ...tree.types import Batch, Key
from .augment import Augment, on_host
from .mix import box, mix

_ERASE_TRIES = 10


class BatchAugment(Protocol):
    def __call__(self, batch: Batch, key: Key, mix_probability: Scalar | None = None) -> Batch: ...


def batch_augment(
    augment: Augment, classes: int, *, mean: Sequence[float] | None = None
) -> BatchAugment:
    """The part of `augment` that follows the `Loader`: `fn(batch, key, mix_probability=None)`.

    It pads and crops, flips, jitters, rotates, cuts out, erases and mixes. An example's draws
    come from `fold(key, batch.index)`, so they do not depend on how the batch is sharded. The
    function compiles, vmaps and can be captured in a CUDA graph.

    Images are floats in [0, 1], N×C×H×W, before and after. With Mixup or CutMix, example i is
    paired with N − 1 − i, and labels become N×`classes`, unsmoothed. A `mix_probability`
    replaces that of `augment`, and may be a tensor.

    Args:
        mean: The colour of the "mean" fill, for each channel. By default mid-grey.
    """
    pad = 0 if on_host(augment) else augment.pad
    crops = pad > 0 or augment.flip > 0 or augment.vertical_flip > 0
    distorts = augment.color_jitter > 0 or augment.rotation > 0 or augment.cutout > 0
    fill = (0.0,) if augment.fill == "black" else tuple(mean or (0.5,))

    def apply(batch: Batch, key: Key, mix_probability: Scalar | None = None) -> Batch:
        if not (crops or distorts or augment.erase > 0 or augment.mixes):
            return batch
        x, y = batch.x, batch.y
        index = torch.arange(len(x), device=x.device) if batch.index is None else batch.index
        keys = random.fold(key, index)
        view = len(x) // augment.splits  # The length of the first view, which stays clean.
        if crops:
            x = _crop_and_flip(x, keys[:view].repeat(augment.splits), pad, augment)
        clean = x
        if augment.color_jitter > 0:
            x = _jitter(x, random.fold(keys, 1), augment.color_jitter)
        if augment.rotation > 0:
            x = _rotate(x, random.fold(keys, 2), augment.rotation)
        if augment.cutout > 0:
            x = _cutout(x, random.fold(keys, 3), augment, fill)
        if augment.splits > 1:
            x = torch.cat([clean[:view], x[view:]])
        if augment.erase > 0:
            x = _erase(x, random.fold(keys, 4), augment)
            if augment.splits > 1 and not augment.erase_clean_split:
                x = torch.cat([clean[:view], x[view:]])
        if augment.mixes:
            chance = augment.mix_probability if mix_probability is None else mix_probability
            x, y = mix(x, y, index, random.fold(key, -1), augment, classes, chance)
        return batch._replace(x=x, y=y)

    return apply


def _crop_and_flip(x: Tensor, keys: Key, pad: int, augment: Augment) -> Tensor:
    top, left, down, across = random.uniform(keys, (4, 1)).unbind(1)

    def line(length: int, offset: Tensor, flipped: Tensor) -> Tensor:
        steps = torch.arange(length, device=x.device)
        return torch.where(flipped, length - 1 - steps, steps) + (offset * (2 * pad + 1)).long()

    rows = line(x.shape[2], top, down < augment.vertical_flip)
    columns = line(x.shape[3], left, across < augment.flip)
    return _pixels(F.pad(x, (pad,) * 4) if pad else x, rows[:, :, None], columns[:, None, :])


def _pixels(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """x[n, c, rows[n, i, j], columns[n, i, j]]."""
    flat = rows * x.shape[3] + columns
    picked = x.flatten(2).gather(2, flat.flatten(1)[:, None].expand(-1, x.shape[1], -1))
    return picked.unflatten(2, flat.shape[1:])


def _jitter(x: Tensor, keys: Key, strength: float) -> Tensor:
    """Brightness, contrast and saturation blend with black, the mean grey and the grey image."""
    draws = random.uniform(keys, (5, 1, 1, 1)).unbind(1)
    # Where the cycle of the three starts, and its direction, give each of the six orders.
    first = (draws[3] * 3).long()
    stride = (draws[4] * 2).long() + 1
    for turn in range(3):
        kind = (first + turn * stride) % 3
        grey = x if x.shape[1] == 1 else 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
        mean_grey = grey.mean((1, 2, 3), keepdim=True)
        base = torch.where(kind == 2, grey, torch.where(kind == 1, mean_grey, 0.0))
        factor = (1 + strength * (2 * draws[turn] - 1)).to(x.dtype)
        x = (base + factor * (x - base)).clamp(0, 1)
    return x


def _rotate(x: Tensor, keys: Key, degrees: float) -> Tensor:
    height, width = x.shape[2:]
    angle = random.uniform(keys, (1, 1), -math.radians(degrees), math.radians(degrees))
    down = torch.arange(height, device=x.device)[:, None] - (height - 1) / 2
    across = torch.arange(width, device=x.device) - (width - 1) / 2
    rows = (angle.cos() * down + angle.sin() * across + (height - 1) / 2).round().long()
    columns = (angle.cos() * across - angle.sin() * down + (width - 1) / 2).round().long()
    # Whatever falls outside is read from a black border.
    return _pixels(F.pad(x, (1,) * 4), rows.clamp(-1, height) + 1, columns.clamp(-1, width) + 1)


def _cutout(x: Tensor, keys: Key, augment: Augment, fill: tuple[float, ...]) -> Tensor:
    height, width = x.shape[2:]
    side = augment.cutout_size or max(min(height, width) // 2, 1)
    chance, down, across = random.uniform(keys, (3,)).unbind(1)
    top, left = (down * height).long() - side // 2, (across * width).long() - side // 2
    inside = box(x, top, left, torch.where(chance < augment.cutout, side, 0), side)
    colour = torch.stack([x.new_full((1, 1), value) for value in fill])
    return torch.where(inside, colour, x)


def _erase(x: Tensor, keys: Key, augment: Augment) -> Tensor:
    """Random erasing (Zhong et al. 2020). Of ten drawn shapes, a box takes the first that fits."""
    channels, height, width = x.shape[1:]
    chance, how_many = random.uniform(keys, (2,)).unbind(1)
    count = (how_many * augment.erase_count).long() + 1
    for i in range(augment.erase_count):
        draws = random.uniform(random.fold(keys, 2 * i), (4, _ERASE_TRIES))
        share, shape, down, across = draws.unbind(1)
        area = (0.02 + share * (1 / 3 - 0.02)) * (height * width) / count[:, None]
        aspect = torch.exp((1 - 2 * shape) * math.log(0.3))
        tall, wide = (area * aspect).sqrt().round().long(), (area / aspect).sqrt().round().long()
        fits = (tall < height) & (wide < width)
        is_first_to_fit = fits & (fits.cumsum(1) == 1)
        is_erased = (chance < augment.erase) & (i < count)
        taken = is_first_to_fit & is_erased[:, None]
        tall, wide = torch.where(taken, tall, 0).sum(1), torch.where(taken, wide, 0).sum(1)
        top = (down[:, 0] * (height - tall + 1)).long()
        left = (across[:, 0] * (width - wide + 1)).long()
        sides = (1, 1) if augment.erase_fill == "color" else (height, width)
        noise = _noise(random.fold(keys, 2 * i + 1), (channels, *sides), augment.erase_fill)
        x = torch.where(box(x, top, left, tall, wide), noise.to(x.dtype), x)
    return x


def _noise(keys: Key, shape: tuple[int, ...], kind: str) -> Tensor:
    if kind == "zero":
        return torch.zeros((), device=keys.device)
    if kind == "clipped":
        return random.normal(keys, shape).clamp(0, 1)
    edge = math.erf(math.sqrt(2))  # Two standard deviations.
    return (0.5 + random.uniform(keys, shape, -edge, edge).erfinv() / math.sqrt(8)).clamp(0, 1)
