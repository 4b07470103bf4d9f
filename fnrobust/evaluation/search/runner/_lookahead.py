"""Several steps of a random search in one pass, for when few examples are left.

Such a search rejects most of its candidates. So the next few are made on the guess that it will,
and the model sees them together. Each example then goes on from the first that it accepts, and
the later ones are thrown away. That is the search that single steps make, in fewer passes.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from .... import tree
from ....searches import Move, Reading, improves
from ._batch import RunBatch, Task
from ._stepping import Stepper

T = TypeVar("T")

_DEEPEST = 8
_OVERHEAD = 2**15  # On a CPU, starting a pass costs about as much as this many input values do.


def advance_looking_ahead(
    stepper: Stepper, task: Task, batch: RunBatch, moves: Sequence[Move], room: int
) -> RunBatch:
    """The batch after these moves. No pass has more than `room` rows."""
    for _, group in groupby(moves, key=id):
        repeats = list(group)
        move = repeats[0]
        if move.greedy and not move.gradient:
            batch = _repeat(stepper, task, batch, move, len(repeats), room)
        else:
            batch = stepper.advance(task, batch, repeats)
    return batch


def _repeat(
    stepper: Stepper, task: Task, batch: RunBatch, move: Move, steps: int, room: int
) -> RunBatch:
    """The batch after `steps` of one greedy move. Rows get there at their own pace."""
    rows = torch.arange(len(batch.y))
    steps_left = torch.full_like(rows, steps)
    finished = []
    accepted, tried = 1, 10  # A first guess at how often a candidate is accepted.
    while len(rows):
        count = len(rows)
        overhead = _OVERHEAD / batch.state.point[0].numel() / count
        depth = _best_depth(accepted / tried, overhead, min(room // count, int(steps_left.max())))
        guesses = _guesses(move, batch, depth)
        reading, _ = stepper.look(task, move, guesses)

        # Each row takes its rejections and then one more guess, whose reading updates it.
        better, _ = improves(reading, guesses.state.best_loss, guesses.state.fooled)
        rejected = (better.view(depth, count).cumsum(0) == 0).sum(0)
        taken = (rejected + 1).clamp_max(depth).minimum(steps_left)
        last = (taken - 1) * count + torch.arange(count)
        batch = _select(guesses, last)
        batch = batch._replace(state=move.update(batch.state, _select(reading, last)))
        accepted += int(better[last].sum())
        tried += int(taken.sum())

        steps_left = steps_left - taken
        done = steps_left == 0
        if done.any():
            finished.append(_select((rows, batch), done))
            rows, batch, steps_left = _select((rows, batch, steps_left), ~done)
    rows, batch = _concatenate(finished)
    return _select(batch, rows.argsort())


def _best_depth(acceptance: float, overhead: float, most: int) -> int:
    """The number of guesses that makes a step cheapest, where one guess costs 1."""

    def cost_of_a_step(depth: int) -> float:
        return (overhead + depth) / (1 - (1 - acceptance) ** depth)

    deepest = max(min(most, _DEEPEST), 1)
    return min(range(1, deepest + 1), key=cost_of_a_step)


def _guesses(move: Move, batch: RunBatch, depth: int) -> RunBatch:
    """The batch, and after it the batches that one rejection after another would give."""
    state = batch.state
    rejection = Reading(
        loss=torch.full_like(state.best_loss, -torch.inf), fooled=torch.zeros_like(state.fooled)
    )
    batches = [batch]
    for _ in range(depth - 1):
        state = move.update(state, rejection)
        batches.append(batch._replace(state=state))
    return _concatenate(batches)


def _concatenate(trees: list[T]) -> T:
    return tree.map(lambda *parts: torch.cat(parts), *trees)


def _select(values: T, rows: Tensor) -> T:
    return tree.map(lambda tensor: tensor[rows], values)
