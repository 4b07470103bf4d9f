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

from ..tree.types import Key
from .call import checked_call
from .rows import pick
from .score import Loss, ModelScore, Reading, Score, read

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
    """

    update: Callable[[State, Reading], State]
    gradient: int = 1
    look: Callable[[Any, Tensor], Reading] | None = None
    greedy: bool = False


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

    def __call__(self, score: Score, x: Tensor, key: Key | int | None = None) -> Tensor:
        if self.loss is not None and isinstance(score, ModelScore):
            score = ModelScore(score.model, score.y, loss=self.loss, target=score.target)

        def attack(score: Score, x: Tensor, key: Key) -> Tensor:
            def look(move: Move, z: Tensor) -> Reading:
                if move.look is not None:
                    return move.look(score, z)
                if isinstance(score, ModelScore):
                    return score.read(z, bool(move.gradient))
                return read(score, z, bool(move.gradient))

            return run(self, look, x, key).best

        return checked_call(attack, score, x, key)


class Budget(NamedTuple):
    """What an evaluation tells the function that builds a named attack's search.

    Attributes:
        like: Images with the shape, type and device of those to be attacked.
        steps: The iterations to take.
        classes: How many logits the model gives.
        targeted: Whether each run has a target class.
        restart: Whether this is a later run of a "boundary" attack, and so must start at random.
        large_radii: Whether to run at three and two times the radius first.
    """

    like: Tensor
    steps: int
    classes: int
    targeted: bool = False
    restart: bool = False
    large_radii: bool = False


class _Tracked(NamedTuple):
    inner: State
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def completed(search: Search) -> Search:
    """The search with a state that keeps its best point, and a tuple for every iteration."""
    made: dict[int, tuple[Move, ...]] = {}

    def moves_of(iteration: Any) -> tuple[Move, ...]:
        if id(iteration) not in made:
            moves = (iteration,) if isinstance(iteration, Move) else iteration
            if not search.keeps_best:
                moves = tuple(Move(partial(_track, m.update), m.gradient, m.look) for m in moves)
            made[id(iteration)] = moves
        return made[id(iteration)]

    def start(x: Tensor, key: Key) -> _Tracked:
        inner, lowest = search.start(x, key), x.new_full(x.shape[:1], -torch.inf)
        return _Tracked(inner, inner.point, x, lowest, torch.zeros_like(lowest, dtype=torch.bool))

    iterations = [moves_of(iteration) for iteration in search.iterations]
    if search.keeps_best:
        return Search(search.start, iterations, search.loss, True)
    return Search(start, [*iterations, (Move(partial(_track, None), 0),)], search.loss, True)


def _track(update: Callable[..., State] | None, state: _Tracked, reading: Reading) -> _Tracked:
    better, fooled = improves(reading, state.best_loss, state.fooled)
    inner = state.inner if update is None else update(state.inner, reading)
    best_loss = torch.where(better, reading.loss, state.best_loss)
    return _Tracked(inner, inner.point, pick(better, state.point, state.best), best_loss, fooled)


def run(search: Search, look: Callable[[Move, Tensor], Reading], x: Tensor, key: Key) -> State:
    """The final state of a search, with a key for each example."""
    search = search if search.keeps_best else completed(search)
    state = search.start(x.detach(), key)
    for moves in search.iterations:
        for move in (moves,) if isinstance(moves, Move) else moves:
            state = move.update(state, look(move, state.point))
    return state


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
        best=pick(better, state.point, state.best),
        best_loss=torch.where(better, reading.loss, state.best_loss),
        fooled=fooled,
    )
