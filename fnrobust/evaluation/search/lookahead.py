"""Several steps of a random search in one pass, for when few examples are left.

Such a search rejects most of its candidates. So the next few are made on the guess that it will,
and the model sees them together. Each example then goes on from the first that it accepts, and
the later ones are thrown away. That is the search that single steps make, in fewer passes.
"""

from collections.abc import Callable
from typing import Any

import torch

from ... import tree
from ...attacks import Move, Reading
from ...attacks.search import improves

_DEEPEST = 8
_OVERHEAD = 2**15  # On a CPU, starting a pass costs about as much as this many input values do.


def looking_ahead(
    move: Move, steps: int, batch: Any, look: Callable[[Any], Reading], room: int
) -> Any:
    """A runner's batch after `steps` of a greedy move. No pass has more than `room` rows."""
    rows = torch.arange(len(batch.y))
    left, finished = torch.full_like(rows, steps), []
    accepted, tried = 1, 10
    while count := len(rows):
        overhead = _OVERHEAD / batch.state.point[0].numel() / count
        depth = _depth(accepted / tried, overhead, min(room // count, int(left.max())))
        guesses = _guesses(move, batch, depth)
        reading = look(guesses)
        better, _ = improves(reading, guesses.state.best_loss, guesses.state.fooled)
        rejected = (better.view(depth, count).cumsum(0) == 0).sum(0)
        taken = (rejected + 1).clamp_max(depth).minimum(left)
        last = (taken - 1) * count + torch.arange(count)
        batch, reading = _rows((guesses, reading), last)
        batch, left = batch._replace(state=move.update(batch.state, reading)), left - taken
        accepted, tried = accepted + int(better[last].sum()), tried + int(taken.sum())
        if not left.all():
            finished.append(_rows((rows, batch), left == 0))
            rows, batch, left = _rows((rows, batch, left), left > 0)
    rows, batch = _joined(finished)
    return _rows(batch, rows.argsort())


def _depth(acceptance: float, overhead: float, most: int) -> int:
    """The number of guesses that makes a step cheapest, where one guess costs 1."""
    depths = range(1, max(min(most, _DEEPEST), 1) + 1)
    return min(depths, key=lambda depth: (overhead + depth) / (1 - (1 - acceptance) ** depth))


def _guesses(move: Move, batch: Any, depth: int) -> Any:
    """The batch, and after it the batches that one rejection after another would give."""
    state, batches = batch.state, [batch]
    rejection = Reading(
        torch.full_like(state.best_loss, -torch.inf), torch.zeros_like(state.fooled)
    )
    for _ in range(depth - 1):
        batches.append(batch._replace(state=(state := move.update(state, rejection))))
    return _joined(batches)


def _joined(trees: list[Any]) -> Any:
    return tree.map(lambda *parts: torch.cat(parts), *trees)


def _rows(values: Any, which: torch.Tensor) -> Any:
    return tree.map(lambda tensor: tensor[which], values)
