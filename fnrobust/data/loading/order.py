"""Which example stands at each place of each training batch.

The order is computed from the seed and the step, and never stored, so any step is reached at once.
A *place* is an index into the batch of all processes together. A *position* is a row of the data.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ... import random
from ...tree.types import Key

_ROUNDS = 6
_PLANNED_EXAMPLES = 2**15


@dataclass(frozen=True)
class Order:
    """The order of the examples of one or two sources. The second's positions follow the first's.

    Attributes:
        lengths: The number of examples in each source.
        shares: The number of places that each source fills in a batch.
    """

    key: Key
    lengths: tuple[int, ...]
    shares: tuple[int, ...]
    steps_per_epoch: int

    def source_of_place(self) -> Tensor:
        """For each place of a batch, 0 if the first source fills it and 1 if the second does."""
        batch_size = sum(self.shares)
        return from_second(batch_size, batch_size - self.shares[0]).long()

    def plan(self, steps: range, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Many steps at a time: the steps (S×1), and the position at each of `places` (S×P)."""
        source_of_place = self.source_of_place()
        at_a_time = max(_PLANNED_EXAMPLES // len(places), 1)
        for first in steps[::at_a_time]:
            some = torch.arange(first, min(first + at_a_time, steps.stop))[:, None]
            epoch, step_in_epoch = some // self.steps_per_epoch, some % self.steps_per_epoch
            positions = torch.empty(len(some), len(places), dtype=torch.int64)
            for source, (length, share) in enumerate(zip(self.lengths, self.shares, strict=True)):
                is_own = source_of_place[places] == source
                rank_in_batch = (source_of_place == source).cumsum(0) - 1
                taken_before = step_in_epoch * share + rank_in_batch[places[is_own]]
                # An epoch may pass over a source several times, each time in a new order.
                key = random.fold(random.fold(self.key, source), epoch)
                key = random.fold(key, taken_before // length)
                rows = shuffled(key, taken_before % length, length)
                positions[:, is_own] = rows + sum(self.lengths[:source])
            yield some, positions

    def augmentation_seeds(self, steps: Tensor | int, places: Tensor) -> np.ndarray:
        """The seed with which the example at each place of each step is augmented."""
        return random.fold(random.fold(random.fold(self.key, -1), steps), places).numpy()

    def stream_seed(self, epoch: int) -> int:
        """The seed of an epoch's pass over an iterable."""
        return int(random.fold(random.fold(self.key, -2), epoch))


def shuffled(key: Key, positions: Tensor, count: int) -> Tensor:
    """The entries at `positions` of a random permutation of 0, …, `count` − 1.

    A Feistel network permutes the smallest square grid that holds `count` cells, and results
    beyond `count` go through it again. The cost does not depend on `count`. `key` broadcasts
    against `positions`.
    """
    side = math.isqrt(count - 1) + 1
    values = positions.flatten().clone()
    keys = key.expand(positions.shape).flatten()
    outside = torch.arange(len(values))
    while len(outside):
        left, right, own = values[outside] // side, values[outside] % side, keys[outside]
        for i in range(_ROUNDS):
            left, right = right, (left + random.fold(own, right * _ROUNDS + i) % side) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= count]
    return values.view(positions.shape)


def places_of_process(batch_size: int, rank: int, processes: int) -> Tensor:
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
