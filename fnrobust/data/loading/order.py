"""Which example stands at each place of each batch. It is computed, never stored."""

import math

import torch
from torch import Tensor

from ... import random
from ...tree.types import Key

_ROUNDS = 6


def shuffled(key: Key, positions: Tensor, count: int) -> Tensor:
    """The entries at `positions` of a random permutation of 0, …, `count` − 1.

    A Feistel network permutes the smallest square grid that holds `count` cells, and results
    beyond `count` go through it again. The cost does not depend on `count`. `key` broadcasts
    against `positions`.
    """
    side = math.isqrt(count - 1) + 1
    values = positions.flatten().clone()
    keys = key.expand(positions.shape).flatten()
    open_ = torch.arange(len(values))
    while len(open_):
        left, right, own = values[open_] // side, values[open_] % side, keys[open_]
        for i in range(_ROUNDS):
            left, right = right, (left + random.fold(own, right * _ROUNDS + i) % side) % side
        values[open_] = left * side + right
        open_ = open_[values[open_] >= count]
    return values.view(positions.shape)


def places(batch_size: int, rank: int, processes: int) -> Tensor:
    """One process's places in the global batch, in rising order.

    They are dealt in the order 0, B − 1, 1, B − 2, …, so that reversing a share of even size
    pairs place i with B − 1 − i, as reversing the whole batch does.
    """
    share = batch_size // processes
    turns = torch.arange(rank * share, (rank + 1) * share)
    return torch.where(turns % 2 == 0, turns // 2, batch_size - 1 - turns // 2).sort().values


def from_second(batch_size: int, count: int) -> Tensor:
    """Which `count` places of a batch the second source fills: whole pairs, evenly spread."""
    pairs = batch_size // 2
    chosen = torch.zeros(batch_size, dtype=torch.bool)
    firsts = torch.arange(count // 2) * pairs // max(count // 2, 1)
    chosen[firsts] = chosen[batch_size - 1 - firsts] = True
    if count % 2:
        chosen[pairs] = True
    return chosen
