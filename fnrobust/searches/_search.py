"""The form that iterative attacks share: look at a point, update a state, and repeat.

An update is a pure function of fixed shapes that never calls the model, and every tensor in a
state has one row for each example. So a search can be run straight through as an attack, while
evaluation takes the same search and drops, repacks, compiles and captures between its updates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..goals import Loss
from ..rows import where_rows
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._calls import checked_call
from ._score import ModelScore, Reading, Score, read

State: TypeAlias = Any
"""A named tuple of tensors, each with a row for each example. `point` is looked at next."""


class Move(NamedTuple):
    """One pass through the model at `state.point`, and then `update(state, reading) -> state`.

    Attributes:
        update: A pure function that never calls the model.
        gradient: The backward passes that the reading needs: 1, or 0 for no gradient.
        look: `look(score, point) -> reading`, in place of the usual pass. It gets a `ModelScore`.
        greedy: The update learns nothing from a reading that does not beat the state's `best_loss`
            and `fooled`. An evaluation may then look at several of the points to come in one pass.
        softening: Above 0, the gradient sees past rounding and past the kinks of ReLUs, if the
            model allows that. It is the width of a kink, as a share of its layer's activations.
    """

    update: Callable[[State, Reading], State]
    gradient: int = 1
    look: Callable[[Any, Tensor], Reading] | None = None
    greedy: bool = False
    softening: float = 0.0


Iteration: TypeAlias = Move | tuple[Move, ...]


class Search(NamedTuple):
    """An attack written as a start and a list of moves.

    It can be called like any attack, as `search(score, x, key)`. In an evaluation, examples are
    also dropped as soon as they fall, and a move that is repeated is compiled and captured.

    Attributes:
        start: `start(x, key) -> state`, with a key for each example. The state is a named tuple
            with the field `point`, and every tensor in it has a row for each example.
        iterations: Each is a `Move`, or a tuple of moves that belong together. Repeat the same
            object where you can, as in `[Move(update)] * 100`.
        loss: `loss(logits, y)`, or `loss(logits, y, target)` in a targeted stage, to maximise in
            place of the score's own loss.
        keeps_best: The state has its own `best` (the result so far) and `fooled` (whether that
            fools the model). Otherwise the result is the best point that was looked at, where
            fooling the model outranks the loss, and the last point is looked at too.
    """

    start: Callable[[Tensor, Key], State]
    iterations: Sequence[Move | tuple[Move, ...]]
    loss: Loss | None = None
    keeps_best: bool = False

    @property
    def softens(self) -> bool:
        """Whether any of its moves wants a softened gradient."""
        return any(move.softening for move in moves_of(self))

    def __call__(self, score: Score, x: Tensor, key: Key | int | None = None) -> Tensor:
        if self.loss is not None and isinstance(score, ModelScore):
            score = score.replace(loss=self.loss)

        def attack(score: Score, x: Tensor, key: Key) -> Tensor:
            return run(self, lambda move, z: look(move, score, z), x, key).best

        return checked_call(attack, score, x, key)


def look(move: Move, score: Score, z: Tensor) -> Reading:
    """The reading that a move asks for, at the points `z`."""
    if move.look is not None:
        return move.look(score, z)
    if isinstance(score, ModelScore):
        return score.read(z, bool(move.gradient), move.softening)
    return read(score, z, bool(move.gradient))


def run(search: Search, reader: Callable[[Move, Tensor], Reading], x: Tensor, key: Key) -> State:
    """The final state of a search, with a key for each example."""
    search = completed(search)
    state = search.start(x.detach(), key)
    for move in moves_of(search):
        state = move.update(state, reader(move, state.point))
    return state


def moves_in(iterations: Sequence[Iteration]) -> list[Move]:
    """The moves of some iterations, in order."""
    moves: list[Move] = []
    for iteration in iterations:
        moves.extend((iteration,) if isinstance(iteration, Move) else iteration)
    return moves


def moves_of(search: Search) -> list[Move]:
    """All the moves of a search, in order."""
    return moves_in(search.iterations)


def map_moves(change: Callable[[Move], Move], search: Search) -> list[Iteration]:
    """A search's iterations with each move changed. A repeated move stays one object."""
    changed: dict[int, Move] = {}
    for move in moves_of(search):
        if id(move) not in changed:
            changed[id(move)] = change(move)
    return [tuple(changed[id(move)] for move in moves_in([each])) for each in search.iterations]


def lowest_loss(x: Tensor) -> Tensor:
    """The `best_loss` of a state before its first reading."""
    return x.new_full(x.shape[:1], -torch.inf)


def none_fooled(x: Tensor) -> Tensor:
    """The `fooled` of a state before its first reading."""
    return x.new_zeros(x.shape[:1], dtype=torch.bool)


def improves(reading: Reading, best_loss: Tensor, fooled: Tensor) -> tuple[Tensor, Tensor]:
    """Where a reading beats the best so far, and the new `fooled`. Fooling outranks the loss."""
    higher = reading.loss > best_loss
    if reading.fooled is None:
        return higher, fooled
    return torch.where(reading.fooled == fooled, higher, reading.fooled), fooled | reading.fooled


def record(state: State, reading: Reading) -> State:
    """A state with `best`, `best_loss` and `fooled` brought up to date with a reading."""
    better, fooled = improves(reading, state.best_loss, state.fooled)
    return state._replace(
        best=where_rows(better, state.point, state.best),
        best_loss=torch.where(better, reading.loss, state.best_loss),
        fooled=fooled,
    )


@replaceable
class _WithBest(NamedTuple):
    """The state of a search that does not keep its best point, and that point beside it."""

    inner: State
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def completed(search: Search) -> Search:
    """The search, with a state that keeps its best point."""
    if search.keeps_best:
        return search

    def start(x: Tensor, key: Key) -> _WithBest:
        inner = search.start(x, key)
        return _WithBest(inner, inner.point, x, lowest_loss(x), none_fooled(x))

    def recording(move: Move) -> Move:
        update = partial(_record_and_update, move.update)
        return Move(update, move.gradient, move.look, softening=move.softening)

    iterations = [*map_moves(recording, search), Move(record, gradient=0)]
    return Search(start, iterations, search.loss, keeps_best=True)


def _record_and_update(
    update: Callable[[State, Reading], State], state: _WithBest, reading: Reading
) -> _WithBest:
    inner = update(state.inner, reading)
    return record(state, reading)._replace(inner=inner, point=inner.point)
