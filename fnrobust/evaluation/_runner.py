"""Carrying a batch through iterations of a search: eagerly, compiled, or as CUDA graphs."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tree
from .._compile import compiled
from .._memory import overwrite
from ..attacks import ThreatModel
from ..attacks._fab import nearest_boundary
from ..attacks._score import Reading
from ..attacks._search import Move, Search, State
from ._subject import Logits
from ._suites import LOSSES, Plan

_log = logging.getLogger("fnrobust")

_HOT = 8  # An iteration that a search repeats this often is worth compiling and capturing.

Iteration = tuple[Move, ...]


class Lanes(NamedTuple):
    """Runs of a search, side by side. Every tensor has a row for each."""

    y: Tensor
    target: Tensor | None
    state: State


class Runner:
    """Advances lanes against one form of the model.

    Args:
        context: Holds while the model runs, or while its kernels are recorded.
        kind: Describes the model's structure. Runners of one kind share compiled code.
        capture: Replay hot iterations as CUDA graphs. Batches should then come in few sizes.
    """

    def __init__(
        self,
        model: Logits,
        *,
        compile: bool = False,
        kind: str = "",
        capture: bool = False,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.model, self.compile, self.capture, self.context = model, compile, capture, context
        self.kind = kind
        self.slots: dict[int, Lanes] = {}
        self.graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self.stream: torch.cuda.Stream | None = None

    def begin(self, plan: Plan, threat: ThreatModel, search: Search) -> None:
        """Take up another search, and let go of the last one's graphs."""
        if getattr(self, "search", None) is search:
            return
        self.plan, self.threat, self.search = plan, threat, search
        counts = Counter(map(id, search.iterations))
        self.hot = {moves for moves, count in counts.items() if count >= _HOT}
        self.slots, self.graphs = {}, {}

    def advance(self, lanes: Lanes, iterations: Sequence[Iteration]) -> Lanes:
        slot = None
        with self.context(), torch.cuda.device_of(lanes.y):
            for moves in iterations:
                if self.capture and id(moves) in self.hot:
                    if lanes is not slot:
                        lanes = slot = self._load(lanes)
                    self._replay(lanes, moves)
                else:
                    lanes = self._iterate(lanes, moves)
        return lanes if slot is None else tree.map(torch.clone, lanes)

    def _iterate(self, lanes: Lanes, moves: Iteration) -> Lanes:
        state = lanes.state
        for move in moves:
            reading = self._look(state.point, lanes.y, lanes.target, move.gradient)
            if self.compile and id(moves) in self.hot and len(lanes.y) > 1:
                _any_size((state, reading))
                state = _compiled(getattr(move.update, "func", move.update), self.threat.norm)(
                    *getattr(move.update, "args", ()), state, reading
                )
            else:
                state = move.update(state, reading)
        return Lanes(lanes.y, lanes.target, state)

    def _look(self, z: Tensor, y: Tensor, target: Tensor | None, gradient: bool) -> Reading:
        readings = [self._look_once(z, y, target, gradient) for _ in range(self.plan.eot)]
        if len(readings) == 1:
            return readings[0]
        mean = tree.map(lambda *each: sum(each) / len(each), *readings)
        return mean._replace(fooled=None if mean.fooled is None else mean.fooled > 0.5)

    def _look_once(self, z: Tensor, y: Tensor, target: Tensor | None, gradient: bool) -> Reading:
        def margins(at: Tensor) -> Tensor:
            logits = self.model(at)  # A compiled backward pass cannot be repeated.
            return logits - logits.gather(1, y[:, None])

        def score(at: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._logits(at)
            return LOSSES[self.plan.loss](logits, y, target), logits.argmax(1) != y

        if not gradient:
            with torch.no_grad():
                return Reading(*score(z))
        if self.plan.name.startswith("fab") and target is None:
            return nearest_boundary(self.threat, margins, z)
        loss, fooled, grad = tree.value_and_grad(score, z)
        return Reading(loss, fooled, grad.contiguous())

    def _logits(self, z: Tensor) -> Tensor:
        if not self.compile or len(z) == 1:  # The compiler would take a batch of one apart.
            return self.model(z)
        _any_size(z)
        return _compiled(_call, self.kind)(self.model, z)

    def _load(self, lanes: Lanes) -> Lanes:
        """Copy lanes to the memory that the graphs of this batch size read and write."""
        size = len(lanes.y)
        if size in self.slots:
            overwrite(self.slots[size], lanes)
        else:
            self.slots[size] = tree.map(
                lambda leaf: leaf.clone(memory_format=torch.contiguous_format), lanes
            )
        return self.slots[size]

    def _replay(self, slot: Lanes, moves: Iteration) -> None:
        key = id(moves), len(slot.y)
        if key not in self.graphs:
            self.graphs[key] = self._record(lambda: self._iterate(slot, moves), slot)
        self.graphs[key].replay()

    def _record(self, iterate: Callable[[], Lanes], slot: Lanes) -> torch.cuda.CUDAGraph:
        graph, self.stream = torch.cuda.CUDAGraph(), self.stream or torch.cuda.Stream()
        # Nothing in a graph's pool outlives a replay, so all graphs can share one.
        pool = next(iter(self.graphs.values())).pool() if self.graphs else None
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            iterate()  # Compiles, and lets the libraries choose kernels and allocate.
            torch.cuda.synchronize()
            free, total = torch.cuda.mem_get_info()
            if free < total / 2:  # Cached memory cannot be released to the pool during capture.
                torch.cuda.empty_cache()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                overwrite(slot, iterate())
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return graph


def can_capture(model: Logits, x: Tensor) -> bool:
    """Whether the model's passes never wait for the host, as a CUDA graph requires."""

    def passes() -> None:
        tree.value_and_grad(lambda at: (model(at), None), x)

    passes()
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        passes()
    except RuntimeError as error:
        _log.info("The model synchronises with the host, so it runs without graphs: %s", error)
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True


def _any_size(rows: object) -> None:
    for leaf in tree.leaves(rows):
        torch._dynamo.maybe_mark_dynamic(leaf, 0)


def _call(model: Logits, z: Tensor) -> Tensor:
    return model(z)


@lru_cache(64)
def _compiled(function: Callable[..., State], kind: str) -> Callable[..., State]:
    return compiled(function, dynamic=None)
