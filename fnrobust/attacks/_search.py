"""The form that iterative attacks share: look at a point, update a state, repeat.

An update is a pure function of fixed shapes that never calls the model, and every tensor in a
state has one row for each example. So `run` makes an attack of a search, while the evaluation
engine takes the same search and drops, repacks, compiles and captures between its updates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from .. import random, tree
from .._errors import check_range
from .._types import Key
from ._rows import pick

Score: TypeAlias = Callable[[Tensor], Tensor]
"""From images (N×…) to a loss for each (N), which an attack maximises."""


class Attack(Protocol):
    """From a score, clean images and one key (or one for each image) to attacked images."""

    def __call__(self, score: Score, x: Tensor, key: Key, /) -> Tensor: ...


class Reading(NamedTuple):
    """What the model says of a batch of points. `fooled` is None when only the loss counts."""

    loss: Tensor
    fooled: Tensor | None = None
    grad: Any = None


State: TypeAlias = Any
"""A named tuple with `point` (to look at next), `best` (the result so far) and `fooled`."""

Look: TypeAlias = Callable[[Tensor, bool], Reading]
"""`look(points, with_gradient)`."""


class Move(NamedTuple):
    """One pass through the model, and then `update(state, reading)`."""

    update: partial[State]
    gradient: bool


class Search(NamedTuple):
    """`start(x, key) -> state`, and the iterations that follow, each of one or more moves."""

    start: Callable[[Tensor, Key], State]
    iterations: Sequence[tuple[Move, ...]]


def run(search: Search, look: Look, x: Tensor, key: Key) -> State:
    """The final state of a search."""
    state = search.start(x.detach(), key)
    for moves in search.iterations:
        for move in moves:
            state = move.update(state, look(state.point, move.gradient))
    return state


def read(score: Score, z: Tensor, gradient: bool, passes: int = 1) -> Reading:
    """The score at `z`, with its gradient if wanted, averaged over passes of a random model."""
    loss, grad = _read_once(score, z, gradient)
    for _ in range(passes - 1):
        more, more_grad = _read_once(score, z, gradient)
        loss, grad = loss + more, grad + more_grad if gradient else None
    if passes > 1:
        loss, grad = loss / passes, grad / passes if gradient else None
    return Reading(loss, None, grad)


def _read_once(score: Score, z: Tensor, gradient: bool) -> tuple[Tensor, Any]:
    if gradient:
        loss, _, grad = tree.value_and_grad(lambda at: (score(at), None), z)
        return loss, grad
    with torch.no_grad():
        return score(z), None


def improves(reading: Reading, best_loss: Tensor, fooled: Tensor) -> tuple[Tensor, Tensor]:
    """Where a reading beats the best so far, and the new `fooled`. Fooling outranks the loss."""
    higher = reading.loss > best_loss
    if reading.fooled is None:
        return higher, fooled
    return torch.where(reading.fooled == fooled, higher, reading.fooled), fooled | reading.fooled


def best_of(attack: Attack, *, restarts: int) -> Attack:
    """Run an attack with `restarts` different keys, and keep each example's highest score."""
    check_range("restarts", restarts, at_least=1)

    def restarted(score: Score, x: Tensor, key: Key) -> Tensor:
        best = attack(score, x, random.fold(key, 0))
        best_loss = read(score, best, False).loss
        for restart in range(1, restarts):
            z = attack(score, x, random.fold(key, restart))
            loss = read(score, z, False).loss
            best, best_loss = pick(loss > best_loss, z, best), torch.fmax(loss, best_loss)
        return best

    return restarted
