"""Resizing a transformer's position embedding, so that it takes images of another size."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from ...tree.types import Weights
from ..normalize import network_of

POSITION_NAMES = ("pos_embed", "pos_embedding")
"""How the name of a position embedding ends."""

_MOST_EXTRA_TOKENS = 8
_EVALUATION_OFFSET = 0.1  # As in Singh et al.'s evaluations at higher resolutions.


def resize_positions(
    embedding: Tensor, grid: int | tuple[int, int], *, offset: float = 0.0
) -> Tensor:
    """Resample a square position embedding, 1×(extra + g²)×D, to another grid of patches.

    The extra tokens in front (class, distillation, registers) are counted from the length, and
    kept. The rest is resampled bicubically, with corners not aligned and no antialiasing.

    Args:
        offset: Sample with the scale (g′ + offset)/g. Singh et al. (2023) use 0.1, and
            Debenedetti et al. (2023) use 0.
    """
    height, width = (grid, grid) if isinstance(grid, int) else grid
    side, extra = _grid_of(embedding)
    if extra > _MOST_EXTRA_TOKENS:
        raise InputError(f"{embedding.shape[1]} positions are not a square grid of patches.")
    if (height, width) == (side, side):
        return embedding
    patches = embedding[:, extra:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    if offset:
        scale = ((height + offset) / side, (width + offset) / side)
        patches = F.interpolate(patches, scale_factor=scale, mode="bicubic")
    else:
        patches = F.interpolate(patches, size=(height, width), mode="bicubic")
    return torch.cat([embedding[:, :extra], patches.flatten(2).mT.to(embedding.dtype)], 1)


def resize_like(embedding: Tensor, target: Tensor, offset: float = 0.0) -> Tensor | None:
    """The embedding in the shape of `target`. None unless the two differ in their grids alone."""
    if embedding.ndim != 3 or target.ndim != 3 or embedding.shape == target.shape:
        return None
    _, extra = _grid_of(embedding)
    side = math.isqrt(max(target.shape[1] - extra, 0))
    if extra + side**2 != target.shape[1] or embedding.shape[2] != target.shape[2]:
        return None
    return resize_positions(embedding, side, offset=offset)


def fit_positions(weights: Weights, module: nn.Module) -> Weights:
    """The weights, with any position embedding resized to the module's, for an evaluation."""
    fitted = dict(weights)
    for name, target in network_of(module).named_parameters():
        if not name.endswith(POSITION_NAMES):
            continue
        for saved_name, saved in weights.items():
            if saved_name.endswith(name):  # A wrapper may have added a prefix.
                resized = resize_like(saved, target, _EVALUATION_OFFSET)
                if resized is not None:
                    fitted[saved_name] = resized
    return fitted


def _grid_of(embedding: Tensor) -> tuple[int, int]:
    """The side of the grid of patches, and the number of tokens in front of it."""
    side = math.isqrt(embedding.shape[1])
    return side, embedding.shape[1] - side**2
