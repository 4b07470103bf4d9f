"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), with keyed draws of fixed shape."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ... import random
from ...tree import Scalar
from ...tree.types import Key
from .augment import Augment

_GAMMA_TRIES = 8  # Each succeeds more than 95 times in 100.


def mix(
    x: Tensor, y: Tensor, index: Tensor, key: Key, augment: Augment, classes: int, chance: Scalar
) -> tuple[Tensor, Tensor]:
    """Mix each example with its mirror in the batch. Returns the images and soft labels."""
    height, width = x.shape[2:]
    if augment.mix_mode == "batch":
        index = torch.zeros_like(index[:1])
    elif augment.mix_mode == "pair":
        index = torch.minimum(index, index.flip(0))
    keys = random.fold(key, index)
    mixing, cutting, down, across, u, v = random.uniform(keys, (6,)).unbind(1)
    can_cut = augment.cutmix > 0 or augment.cutmix_sides is not None
    if not can_cut:
        cut_share = 0.0
    elif augment.mixup > 0:
        cut_share = augment.cutmix_share
    else:
        cut_share = 1.0
    mixed, cut = mixing < chance, cutting < cut_share
    other = x.flip(0)
    kept = torch.ones_like(mixing)  # Each image's share of its own pixels, and so of its label.
    if augment.mixup > 0:
        kept = torch.where(mixed & ~cut, beta(random.fold(keys, 0), augment.mixup), kept)
        x = torch.lerp(other, x, kept.to(x.dtype)[:, None, None, None])
    if can_cut:
        if augment.cutmix_sides is None:
            side = (1 - beta(random.fold(keys, 1), augment.cutmix)).sqrt()
            tall, wide = (side * height).long(), (side * width).long()
            top, left = (down * height).long() - tall // 2, (across * width).long() - wide // 2
        else:
            low, high = augment.cutmix_sides
            tall = ((low + u * (high - low)) * height).long()
            wide = ((low + v * (high - low)) * width).long()
            top, left = (down * (height - tall + 1)).long(), (across * (width - wide + 1)).long()
        pasted = box(x, top, left, torch.where(mixed & cut, tall, 0), wide)
        x = torch.where(pasted, other, x)
        kept = kept - pasted.sum((1, 2, 3)) / (height * width)
    if y.ndim == 1:
        y = y[:, None] == torch.arange(classes, device=y.device)
    y = y.to(torch.promote_types(x.dtype, torch.float32))
    return x, torch.lerp(y.flip(0), y, kept.to(y.dtype)[:, None])


def box(x: Tensor, top: Tensor, left: Tensor, height: Tensor | int, width: Tensor | int) -> Tensor:
    """An N×1×H×W mask of one box for each image, cut at the border."""

    def span(length: int, start: Tensor, extent: Tensor | int) -> Tensor:
        steps = torch.arange(length, device=x.device)
        return (steps >= start[:, None]) & (steps < (start + extent)[:, None])

    rows, columns = span(x.shape[2], top, height), span(x.shape[3], left, width)
    return rows[:, None, :, None] & columns[:, None, None, :]


def beta(keys: Key, alpha: float) -> Tensor:
    """Beta(α, α), from two gamma draws (Marsaglia and Tsang 2000), kept as logarithms."""
    d = alpha + 2 / 3
    z = random.normal(random.fold(keys, 0), (2, _GAMMA_TRIES))
    u = random.uniform(random.fold(keys, 1), (2, _GAMMA_TRIES + 1)).log()
    log_v = 3 * (1 + z / math.sqrt(9 * d)).clamp(min=1e-10).log()
    accepted = u[..., 1:] < z * z / 2 + d * (1 - log_v.exp() + log_v)
    # That draws Gamma(α + 1); a uniform to the power 1/α brings it down to Gamma(α).
    is_first = accepted & (accepted.cumsum(-1) == 1)
    gamma = torch.where(is_first, log_v, 0.0).sum(-1) + u[..., 0] / alpha
    return torch.sigmoid(gamma[..., 0] - gamma[..., 1])
