"""Gaussian noise for all of a model's weights at once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import random
from ..torch_internals.tracing import is_plain_eager
from ..tree.types import Key

_BLOCK = 2**15
"""Hashes in a block. Its temporaries fit a CPU core's cache."""


def normal_like(key: Key, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Standard normal float32 draws in the shapes of `tensors`, whatever their layout.

    Unlike `random.normal`, this takes four draws from each 64-bit hash, which halves the main
    cost and cuts the tails off at 4.85, and serves all the tensors with one set of kernels.
    """
    sizes = [tensor.numel() for tensor in tensors]
    hashes = max(math.ceil(sum(sizes) / 4), 1)
    blocks = math.ceil(hashes / _BLOCK)
    width = math.ceil(hashes / blocks)
    counters = torch.arange(blocks * width, device=key.device).view(blocks, width)
    if key.is_cpu and is_plain_eager():
        quarters = (random.fold(key, block).view(torch.int16) for block in counters)
        draws = torch.cat([half for block in quarters for half in _box_muller(block)])
    else:  # The same numbers, by shifts, which vmap and fuse where a view of the bits does not.
        shifts = torch.arange(48, -1, -16, device=key.device)
        shifted = (random.fold(key, counters).unsqueeze(-1) << shifts) >> 48
        draws = torch.cat(_box_muller(shifted.flatten(-2)), -1).flatten()
    parts = draws[: sum(sizes)].split(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _box_muller(quarters: Tensor) -> tuple[Tensor, Tensor]:
    """Two normal draws from each two uniform 16-bit integers."""
    u, v = quarters.float().chunk(2, -1)
    radius = (u + (2**15 + 0.5)).mul_(2**-16).log_().mul_(-2).sqrt_()
    angle = v * (math.pi / 2**15)
    return angle.cos().mul_(radius), angle.sin().mul_(radius)
