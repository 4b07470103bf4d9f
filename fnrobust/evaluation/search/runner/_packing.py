"""Keeping batches full while runs drop out of a search."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .... import tree
from ._batch import RunBatch, Task


class Packed(NamedTuple):
    """Some rows of a group and their batch, which may be padded with repeats of them."""

    rows: Tensor
    batch: RunBatch
    task: Task


class Packer:
    """Holds the batches of the rows that are still being searched.

    Args:
        start: From rows to their batch at the start of the search.
        task_of: From rows to their task.
        size: The most rows in a batch.
        padded: Pad the batches to few sizes, as CUDA graphs need.
    """

    def __init__(
        self,
        start: Callable[[Tensor], RunBatch],
        task_of: Callable[[Tensor], Task],
        size: int,
        *,
        padded: bool,
    ) -> None:
        self._start = start
        self._task_of = task_of
        self._size = size
        self._padded = padded
        self._batches: list[Packed] = []

    def pack(self, rows: Tensor) -> list[Packed]:
        """The batches of just these rows. Write an advanced batch back into the list.

        The first call starts the search. Later calls may only leave rows out.
        """
        if not len(rows):
            self._batches = []
        elif not self._batches:
            self._batches = self._lay_out(rows, lambda places: self._start(rows[places]))
        elif len(rows) < sum(len(each.rows) for each in self._batches):
            self._batches = self._repack(rows)
        return self._batches

    def _repack(self, rows: Tensor) -> list[Packed]:
        held = torch.cat([each.rows for each in self._batches])
        counts = [len(each.rows) for each in self._batches]

        def without_padding(*leaves: Tensor) -> Tensor:
            return torch.cat([leaf[:count] for leaf, count in zip(leaves, counts, strict=True)])

        joined = tree.map(without_padding, *[each.batch for each in self._batches])
        self._batches.clear()  # This frees their memory for the new ones.
        kept = torch.isin(held, rows).nonzero().flatten()

        def batch_of(places: Tensor) -> RunBatch:
            chosen = kept[places].to(joined.y.device)
            return tree.map(lambda leaf: leaf[chosen], joined)

        return self._lay_out(rows, batch_of)

    def _lay_out(self, rows: Tensor, batch_of: Callable[[Tensor], RunBatch]) -> list[Packed]:
        return [
            Packed(rows[places[:count]], batch_of(places), self._task_of(rows[places]))
            for places, count in self._places(len(rows))
        ]

    def _places(self, count: int) -> Iterator[tuple[Tensor, int]]:
        """The places among the rows that go in each batch, and how many are not padding."""
        places = torch.arange(count)
        if self._padded:
            for part in places.split(self._size):
                length = min(padded_size(len(part)), self._size)
                yield part[torch.arange(length) % len(part)], len(part)
        else:
            for part in places.tensor_split(math.ceil(count / self._size)):
                yield part, len(part)


def padded_size(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, …, so that few graphs serve, with little padding."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 4 * count <= 3 * power else power
