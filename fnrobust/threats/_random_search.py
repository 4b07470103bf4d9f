"""The loop of every random search: change the best point at random, and keep what is better."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from .. import random
from ..searches import Move, Reading, Search, lowest_loss, none_fooled, record
from ..torch_internals.tracing import replaceable
from ..tree.types import Key

Size = TypeVar("Size", bound=Hashable)

Proposal = Callable[[tuple[Tensor, ...], Tensor, Key], Tensor]
"""`propose(region, best, key) -> candidate`."""


@replaceable
class _State(NamedTuple):
    region: tuple[Tensor, ...]  # What proposals need to know of the clean images.
    key: Key
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def random_search(
    first: Callable[[Tensor, Key], tuple[tuple[Tensor, ...], Tensor]],
    proposal: Callable[[Size], partial[Tensor]],
    sizes: Sequence[Size],
) -> Search:
    """A search with one query for each of `sizes`.

    Args:
        first: `first(x, key)` gives the region and the first point.
        proposal: From a size to the `Proposal` that makes changes of that size. It binds the size
            as a tensor, so that one compiled update serves every query.
    """

    def start(x: Tensor, key: Key) -> _State:
        now, later = random.split(key)
        region, z = first(x, now)
        return _State(region, later, z, z, lowest_loss(x), none_fooled(x))

    moves = {
        size: Move(partial(_update, proposal(size)), gradient=0, greedy=True) for size in set(sizes)
    }
    queries = [moves[size] for size in sizes]
    return Search(start, [*queries, Move(record, gradient=0)], keeps_best=True)


def _update(propose: Proposal, state: _State, reading: Reading) -> _State:
    state = record(state, reading)
    point = propose(state.region, state.best, state.key)
    return state._replace(key=random.fold(state.key, 0), point=point)
