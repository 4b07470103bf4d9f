"""Carrying a batch through iterations of a search: eagerly, compiled, or as CUDA graphs.

The first result of a compiled function or a graph is compared with the plain one. If it fails or
disagrees, the speed-up is dropped with a warning, unless the user asked for it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tree
from ...attacks import ModelScore, Move, Reading, Search
from ...attacks.rows import axes
from ...attacks.score import Loss, raw_reading, without_nan
from ...attacks.search import State
from ...attacks.soften import Softened
from ...errors import RunError
from ...speed.compile import compiled
from ...torch_internals.tracing import vary_rows
from ...tree.memory import is_out_of_memory, overwrite
from ..inputs.model import Logits
from .graphs import Graphs
from .lookahead import looking_ahead

log = logging.getLogger("fnrobust")

_HOT = 8  # An update that a search repeats this often is worth compiling and capturing.


class Batch(NamedTuple):
    """Runs of a search, side by side. Every tensor has a row for each.

    Attributes:
        gradients: The sum of all their gradients so far, which shows whether those were finite.
    """

    y: Tensor
    target: Tensor | None
    state: State
    gradients: Tensor


class Task:
    """A search, with what it maximises.

    Attributes:
        lasting: It serves many batches, so that compiling and capturing its updates can pay.
    """

    def __init__(self, search: Search, loss: Loss, eot: int, *, lasting: bool) -> None:
        self.search, self.loss, self.eot, self.lasting = search, loss, eot, lasting
        counts = Counter(id(move) for moves in search.iterations for move in moves)
        self.hot = {move for move, count in counts.items() if count >= _HOT and lasting}


class _Disagreement(Exception):
    def __str__(self) -> str:
        return "its result differs from the plain one"


class Runner:
    """Advances batches against one form of the model.

    Args:
        kind: Describes the model's structure. Runners of one kind share compiled code.
        required: The user asked for compilation, so its failure is an error.
        repeatable: The model gives the same result twice, so results can be compared.
        capture: Replay CUDA graphs. Batches should then come in few sizes.
        context: Holds while the model runs, or while its kernels are recorded.
        softenable: The form for moves that soften the gradient. With none, they take it as it is.
        looks_ahead: Fill a small batch with the points that a greedy search may come to next.
    """

    def __init__(
        self,
        model: Logits,
        *,
        compile: bool = False,
        kind: str = "",
        required: bool = False,
        repeatable: bool = True,
        capture: bool = False,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
        softenable: Logits | None = None,
        looks_ahead: bool = False,
    ) -> None:
        self.model, self.compile, self.kind, self.required = model, compile, kind, required
        self.repeatable, self.capture, self.context = repeatable, capture, context
        self.softenable, self.looks_ahead = softenable, looks_ahead
        self.release()

    def release(self) -> None:
        """Let go of the graphs and their memory."""
        self.task: Task | None = None
        self.graphs, self.compared = Graphs(), set[Hashable]()
        self.slots: dict[Hashable, Any] = {}

    def advance(self, task: Task, batch: Batch, iterations: Sequence[Any], room: int) -> Batch:
        """The batch after some iterations, which may use `room` rows. The given one is kept."""
        if task is not self.task and task.lasting:
            self.release()
            self.task = task
        moves = [move for iteration in iterations for move in iteration]
        with self.context(), torch.cuda.device_of(batch.y):
            if self.capture and task.lasting:
                try:
                    return self._replayed(task, batch, moves)
                except Exception as error:
                    if is_out_of_memory(error) or isinstance(error, RunError):
                        raise
                    problem = _summary(error)
                self.capture = False
                self.release()
                batch = self._stepped(task, batch, moves)  # A fault of the model's shows here.
                log.warning("CUDA graphs failed (%s), so the attacks run without them.", problem)
                return batch
            # Guesses add rows, which a threat model with a value for each row would not fit.
            if self.looks_ahead and task.lasting and 2 * len(batch.y) <= room:
                return self._ahead(task, batch, moves, room)
            return self._stepped(task, batch, moves)

    def _ahead(self, task: Task, batch: Batch, moves: list[Move], room: int) -> Batch:
        def look(move: Move, guesses: Batch) -> Reading:
            return self._look(task, move, guesses)[0]

        for _, (move, *more) in groupby(moves, id):
            if move.greedy and not move.gradient:
                batch = looking_ahead(move, 1 + len(more), batch, partial(look, move), room)
            else:
                batch = self._stepped(task, batch, [move, *more])
        return batch

    def _stepped(self, task: Task, batch: Batch, moves: list[Move]) -> Batch:
        for move in moves:
            reading, gradients = self._look(task, move, batch)
            batch = Batch(
                batch.y, batch.target, self._update(task, move, batch, reading), gradients
            )
        return batch

    def _replayed(self, task: Task, batch: Batch, moves: list[Move]) -> Batch:
        """Every pass through the model is a graph, so all of them share one pool of memory."""
        size = len(batch.y)
        slot = self._store(size, batch)
        for move in moves:
            kind = size, move.gradient, self._own_look(move)
            self._replay(kind, partial(self._look, task, move, slot), slot.gradients)
            update = partial(self._update, task, move, slot, self.slots[kind][0])
            if id(move) in task.hot:
                self._replay((size, id(move)), update, slot.state)
            else:
                overwrite(slot.state, update())
        return tree.map(torch.clone, slot)

    def _store(self, key: Hashable, values: Any) -> Any:
        """Copy tensors to the memory that graphs read and write."""
        if key in self.slots:
            return overwrite(self.slots[key], values)
        clone = partial(torch.clone, memory_format=torch.contiguous_format)
        return self.slots.setdefault(key, tree.map(clone, values))

    def _replay(self, key: Hashable, function: Callable[[], Any], into: Any) -> None:
        """Write a function's result in place: a state, or the sum of gradients after a reading."""
        if key in self.graphs:
            self.graphs[key].replay()
            return
        expected = self.graphs.rehearse(lambda: tree.map(torch.clone, function()))
        reads = isinstance(into, Tensor)
        self.slots[key] = target = (
            (tree.map(torch.empty_like, expected[0]), into) if reads else into
        )
        self.graphs.record(key, lambda: overwrite(target, function())).replay()
        if not (_readings_agree(target[0], expected[0]) if reads else _agree(target, expected)):
            raise _Disagreement

    def _look(self, task: Task, move: Move, batch: Batch) -> tuple[Reading, Tensor]:
        """The reading at the state's point, without its labels, and the new sum of gradients."""
        readings = [self._look_once(task, move, batch) for _ in range(task.eot)]
        reading = readings[0]
        if len(readings) > 1:
            reading = tree.map(lambda *each: sum(each) / len(each), *readings)
            reading = reading._replace(
                fooled=None if reading.fooled is None else reading.fooled > 0.5
            )
        if (grad := reading.grad) is None:
            return reading, batch.gradients
        gradients = batch.gradients + grad.sum(axes(grad))
        return reading._replace(grad=without_nan(grad).contiguous()), gradients

    def _own_look(self, move: Move) -> Any:
        if move.look is None and move.softening and self.softenable is not None:
            return Softened(move.softening)
        return move.look

    def _look_once(self, task: Task, move: Move, batch: Batch) -> Reading:
        z, look = batch.state.point, self._own_look(move)

        def read(model: Logits) -> Reading:
            score = ModelScore(model, batch.y, loss=task.loss, target=batch.target)
            found = look(score, z) if look else raw_reading(score, z, bool(move.gradient))
            return Reading(*found[:4])

        if isinstance(look, Softened) and self.softenable is not None:
            return read(self.softenable)
        # A compiled backward pass cannot be repeated, and a batch of one would be taken apart.
        if not self.compile or look or len(z) == 1:
            return read(self.model)

        def quick(at: Tensor) -> Tensor:
            _any_size(at)
            return _compiled(_call, self.kind)(self.model, at)

        agree = _readings_agree if self.repeatable else lambda found, expected: True
        return self._compiled(move.gradient, partial(read, quick), partial(read, self.model), agree)

    def _update(self, task: Task, move: Move, batch: Batch, reading: Reading) -> State:
        state, reading = batch.state, Reading(*reading[:4], batch.y, batch.target)
        if not (self.compile and id(move) in task.hot and len(batch.y) > 1):
            return move.update(state, reading)

        def quick() -> State:
            _any_size((state, reading))
            given: Any = move.update
            plain = not isinstance(given, partial) or given.keywords
            update, arguments = (given, ()) if plain else (given.func, given.args)
            kind = str([type(each) for each in arguments])
            return _compiled(update, kind)(*arguments, state, reading)

        return self._compiled(
            ("update", id(move)), quick, lambda: move.update(state, reading), _agree
        )

    def _compiled(
        self,
        key: Hashable,
        quick: Callable[[], Any],
        plain: Callable[[], Any],
        agree: Callable[[Any, Any], bool],
    ) -> Any:
        try:
            found = quick()
            if key not in self.compared and not agree(found, plain()):
                raise _Disagreement
        except Exception as error:
            if is_out_of_memory(error) or self.graphs.recording:
                raise
            expected = plain()  # A fault of the model's or the attack's own shows here.
            if self.required:
                raise RunError(
                    f"Compiling failed ({_summary(error)}). Evaluate without it."
                ) from error
            log.warning("Compiling failed (%s), so the attacks run without it.", _summary(error))
            self.compile = False
            return expected
        self.compared.add(key)
        return found


def padded_size(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, …, so that few graphs serve, with little padding."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 4 * count <= 3 * power else power


def _readings_agree(found: Reading, expected: Reading) -> bool:
    """Alike, even in bfloat16, where rounding moves many units across the kink of a ReLU."""
    for a, b, tolerance in (
        (found.logits, expected.logits, 0.05),
        (found.grad, expected.grad, 0.3),
    ):
        if b is not None:
            a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
            if (a - b).norm() > tolerance * b.norm():
                return False
    return True


def _agree(found: State, expected: State) -> bool:
    """Alike but for the few choices that rounding decides."""
    pairs = list(zip(tree.leaves(found), tree.leaves(expected), strict=True))
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return False
    apart = [(~a.isclose(b, 1e-3, 1e-5, True)).sum() > 1 + b.numel() // 20 for a, b in pairs]
    return not torch.stack(apart).any()


def _summary(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def _any_size(rows: object) -> None:
    for leaf in tree.leaves(rows):
        vary_rows(leaf)


def _call(model: Logits, z: Tensor) -> Tensor:
    return model(z)


@lru_cache(64)
def _compiled(function: Callable[..., State], kind: str) -> Callable[..., State]:
    return compiled(function, dynamic=None)
