"""A group of runs on its way through an attack.

The runs go through a search in chunks of iterations. After each chunk, claims of success are
confirmed, and the runs that remain are repacked into full batches.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ... import random, tree
from ...attacks import Attack, ModelScore, Search, ThreatModel, margin
from ...attacks.rows import wide
from ...errors import InputError
from ...torch_internals.tracing import is_plain_eager
from ..engine.votes import MOST_VOTES, QUICK_VOTES
from ..inputs.threats import for_examples
from .runner import Batch, Runner, Task, padded_size
from .stages import Plan
from .verdicts import Find, Finds

if TYPE_CHECKING:
    from .scheduler import Engine

_STRETCHES = 1.001, 1.0, 1.01, 1.05
"""A point on the boundary is moved out by the first of these that fools the unmodified model. The
first keeps the verdict from resting on rounding."""


class Tally(IntEnum):
    """What a stage counts. Journals store the counts in this order."""

    SECONDS = 0
    FORWARD = 1
    BACKWARD = 2
    REFUSED = 3  # Results that the threat model does not allow.
    NOT_FINITE = 4  # Sightings of a gradient that is not finite.
    MOVED = 5  # Results that differ from their clean image.


def _zeros() -> Tensor:
    return torch.zeros(len(Tally), dtype=torch.float64)


@dataclass
class Work:
    """The runs of a stage, in order, and what has come of them.

    Attributes:
        name: Of its records in the journal.
        example: Each run's example.
        attempt: Each run's target rank (from 0) times the plan's restarts, plus its restart.
        fallen: Whether each example has fallen to this stage.
        margin: If wanted, the margin at each run's best point; NaN where it did not finish. In a
            search for minimum radii, it is the radius that the run found.
        cursor: The runs before this are finished.
        attacks: Those that have been built, by whether they are for restarts.
    """

    name: str
    plan: Plan
    threat: ThreatModel
    example: Tensor
    attempt: Tensor
    finds: Finds
    fallen: Tensor
    margin: Tensor | None = None
    cursor: int = 0
    tally: Tensor = field(default_factory=_zeros)
    attacks: dict[bool, Any] = field(default_factory=dict)

    def prefers(self, finds: dict[int, Find], find: Find) -> bool:
        """Whether a find counts: the earliest does, or for minimum radii the nearest."""
        if (held := finds.get(find.example)) is None:
            return True
        return (
            (find.norm, find.run) < (held.norm, held.run)
            if self.plan.minimal
            else find.run < held.run
        )


class _Inputs(NamedTuple):
    x: Tensor
    y: Tensor
    target: Tensor | None
    key: Tensor


class _Packed(NamedTuple):
    """Rows of the group, with their batch, which may be padded beyond them."""

    rows: Tensor
    batch: Batch
    task: Task


class Group:
    """Some runs of a stage. A row is a place among them, and each process takes every nth row.

    Nothing outside the group changes, so it can be given up and begun again.
    """

    def __init__(self, engine: Engine, work: Work, runs: Tensor, restart: bool) -> None:
        self.engine, self.work, self.runs, self.restart = engine, work, runs, restart
        self.batching, self.world = engine.batching, engine.batching.world
        self.example = work.example[runs]
        self.mine = torch.arange(len(runs))[self.world.rank :: self.world.size]
        self.finds: dict[int, Find] = {}
        self.margin = torch.full((len(runs),), math.nan)
        self.tally = _zeros()

    def run(self, report: Callable[[float], None]) -> None:
        self.batching.share(self._build)
        if not isinstance(task := self.work.attacks[self.restart], Task):
            self._share(self._call_function)
            return
        length = len(task.search.iterations)
        doubtful = self._search(self.mine, self.engine.quick, length, report)
        if any(self.world.gather(len(doubtful))):
            self._search(doubtful, self.engine.exact, length, lambda _: report(1))

    def _build(self) -> None:
        self._attack(torch.arange(1))

    def _search(
        self, rows: Tensor, runner: Runner, length: int, report: Callable[[float], None]
    ) -> Tensor:
        """Take some of this process's rows through the search. Returns those in doubt."""
        packed: list[_Packed] | None = None
        doubtful = rows[:0]

        def advance(start: int, stop: int, tally: Tensor) -> list[Find]:
            nonlocal packed, doubtful
            packed, finds = self._pack(packed, rows, runner), []
            for i, (own, batch, task) in enumerate(packed):
                chunk = task.search.iterations[start:stop]
                batch = runner.advance(task, batch, chunk, self.batching.size)
                packed[i] = _Packed(own, batch, task)
                tally[[Tally.FORWARD, Tally.BACKWARD]] += len(own) * task.eot * _passes(chunk)
                signs = torch.stack([batch.state.fooled, ~batch.gradients.isfinite()])
                claimed, not_finite = signs.cpu()[:, : len(own)]
                tally[Tally.NOT_FINITE] += not_finite.sum()
                if len(places := claimed.nonzero().flatten()):
                    points = batch.state.best[places.to(self.world.device)]
                    finds += self._confirm(own[places], points, tally, votes=QUICK_VOTES)
                    if runner is not self.engine.exact:
                        doubtful = torch.cat([doubtful, own[places]])
            return finds

        def conclude(tally: Tensor) -> list[Find]:
            nonlocal doubtful
            finds: list[Find] = []
            for own, batch, _ in self._pack(packed, rows, runner):
                (x, y, target, _), best = self._inputs(own), batch.state.best[: len(own)]
                moved = (best != x).flatten(1).any(1)
                tally[Tally.MOVED] += int(moved.sum())
                if self.work.plan.minimal:
                    unconfirmed = self._confirm_near(own[moved.cpu()], best[moved], finds, tally)
                    doubtful = torch.cat([doubtful, unconfirmed])
                elif self.work.margin is not None:
                    logits = self.engine.outputs.as_logits(self.engine.judge.logits(best))
                    self.margin[own] = margin(logits, y, target).cpu()
                if self.engine.judge.randomised:
                    # Noise chose the best point, so a gradient attack offers its last instead.
                    climbed = self.work.plan.kind.family == "gradient"
                    offered = batch.state.point[: len(own)] if climbed else best
                    finds += self._confirm(own, offered, tally)
            return finds

        for start, stop in _chunks(length):
            before = self.tally[Tally.FORWARD].item()
            self._share(lambda tally: advance(start, stop, tally))  # noqa: B023
            rows = self._pending(rows[~torch.isin(rows, doubtful)])
            report(stop / length)
            if self.tally[Tally.FORWARD] == before:  # No process has a run left.
                break
        measured_or_own = self.work.margin is not None or self.work.plan.own is not None
        if measured_or_own or self.engine.judge.randomised:
            self._share(conclude)
        if self.work.margin is not None:
            for measured, values in self.world.gather((rows, self.margin[rows])):
                self.margin[measured] = values
        return self._pending(doubtful.sort().values)

    def _call_function(self, tally: Tensor) -> list[Find]:
        """Run an attack that is a plain function, and so cannot be stopped part of the way."""
        plan, finds = self.work.plan, []
        gradients = torch.zeros((), device=self.world.device)

        def note(grad: Tensor | None) -> None:
            gradients.add_(0 if grad is None else grad.detach().sum())

        def model(z: Tensor) -> Tensor:
            differentiated = z.requires_grad and torch.is_grad_enabled()
            if differentiated and self.engine.refusal:
                raise InputError(self.engine.refusal)
            tally[Tally.FORWARD] += len(z)
            tally[Tally.BACKWARD] += len(z) * differentiated
            if differentiated and is_plain_eager():
                (z := z.view_as(z)).register_hook(note)
            return self.engine.exact.model(z)

        for rows in self.batching.split(self.mine):
            x, y, target, key = self._inputs(rows)
            score = ModelScore(model, y, loss=plan.loss_function, target=target)
            with torch.enable_grad():
                z = self._attack(rows)(score, x.clone(), key)
            if not isinstance(z, Tensor) or z.shape != x.shape:
                raise InputError(f"{plan.name} must return images shaped like those it gets.")
            z = z.detach().to(x)
            tally[Tally.MOVED] += int((z != x).flatten(1).any(1).sum())
            finds += self._confirm(rows, z, tally)
        tally[Tally.NOT_FINITE] += int(~gradients.isfinite())
        return finds

    def _share(self, work: Callable[[Tensor], list[Find]]) -> None:
        """Do work that adds to a tally and returns finds, and take in those of all processes."""
        tally = _zeros()
        for finds, counts in self.batching.share(lambda: (work(tally), tally)):
            self.tally += counts
            for find in finds:
                if self.work.prefers(self.finds, find):
                    self.finds[find.example] = find

    def _confirm_near(
        self, rows: Tensor, points: Tensor, finds: list[Find], tally: Tensor
    ) -> Tensor:
        """Add finds for points on the boundary, and note their radii. Returns the other rows."""
        for stretch in _STRETCHES:
            if not len(rows):
                break
            x, own = self._inputs(rows).x, self._threat(rows)
            z = own.clamp_to_box(torch.lerp(x, points, stretch))
            ball = own.with_radius(wide(2 * own.size(z - x), x))
            found = self._confirm(rows, z, tally, ball)
            finds += found
            radii = {find.run: find.norm for find in found}
            self.margin[rows] = torch.tensor(
                [radii.get(run, math.nan) for run in self.runs[rows].tolist()]
            )
            left = self.margin[rows].isnan()
            rows, points = rows[left], points[left.to(points.device)]
        return rows

    def _confirm(
        self,
        rows: Tensor,
        points: Tensor,
        tally: Tensor,
        threat: ThreatModel | None = None,
        votes: int = MOST_VOTES,
    ) -> list[Find]:
        x, y, _, _ = self._inputs(rows)
        finds, refused = self.engine.judge.confirm(
            threat or self._threat(rows), x, y, points, self.runs[rows], self.example[rows], votes
        )
        tally[Tally.REFUSED] += refused
        return finds if self.engine.keep != 0 else [find._replace(image=None) for find in finds]

    def _pending(self, rows: Tensor) -> Tensor:
        """The rows whose example has fallen neither to them nor to an earlier run."""
        if self.work.plan.minimal:
            return rows
        pairs = zip(self.runs[rows].tolist(), self.example[rows].tolist(), strict=True)
        standing = [i not in self.finds or run < self.finds[i].run for run, i in pairs]
        return rows[torch.tensor(standing, dtype=torch.bool)]

    @cached_property
    def _loaded(self) -> _Inputs:
        """The image, label, target and key of each of this process's rows."""
        engine, plan, device = self.engine, self.work.plan, self.world.device
        example, attempt = self.example[self.mine], self.work.attempt[self.runs[self.mine]]
        stream = random.fold(random.key(engine.seed), zlib.crc32(plan.stream.encode()))
        rank = 1 + attempt // plan.restarts
        return _Inputs(
            engine.examples.images(example, device),
            engine.examples.y[example].to(device),
            engine.ranked[example, rank].to(device) if plan.targets else None,
            random.fold(random.fold(stream, example), attempt).to(device),
        )

    def _inputs(self, rows: Tensor) -> _Inputs:
        places = (rows // self.world.size).to(self.world.device)
        return tree.map(lambda leaf: leaf[places], self._loaded)

    def _threat(self, rows: Tensor) -> ThreatModel:
        return for_examples(self.work.threat, self.example[rows], self.engine.examples.shape)

    def _attack(self, rows: Tensor) -> Any:
        """A `Task` or a function for these rows. It is built once, unless threat models differ."""
        work, threat = self.work, self._threat(rows)
        if threat is not work.threat or self.restart not in work.attacks:
            like = torch.zeros(1, *self.engine.examples.shape[1:], device=self.world.device)
            attack: Attack = work.plan.attack(threat, like, self.engine.classes, self.restart)
            work.attacks[self.restart] = (
                Task(attack, work.plan.loss_function, work.plan.eot, lasting=threat is work.threat)
                if isinstance(attack, Search)
                else attack
            )
        return work.attacks[self.restart]

    def _pack(self, packed: list[_Packed] | None, rows: Tensor, runner: Runner) -> list[_Packed]:
        """Batches of just these rows: new ones, or taken from those that are packed."""
        if not len(rows):
            return []
        lasting = self.work.attacks[self.restart].lasting
        layout = list(self._layout(len(rows), runner.capture and lasting))
        if packed is None:
            return [self._start(rows[places], count) for places, count in layout]
        held = torch.cat([each.rows for each in packed])
        if len(held) == len(rows):
            return packed
        counts = [len(each.rows) for each in packed]
        joined = tree.map(
            lambda *leaves: torch.cat([t[:count] for t, count in zip(leaves, counts, strict=True)]),
            *[each.batch for each in packed],
        )
        packed.clear()
        kept = torch.isin(held, rows).nonzero().flatten()
        for places, count in layout:
            chosen = kept[places].to(self.world.device)
            batch = tree.map(lambda leaf, chosen=chosen: leaf[chosen], joined)
            packed.append(_Packed(rows[places[:count]], batch, self._attack(rows[places])))
        return packed

    def _layout(self, count: int, padded: bool) -> Iterator[tuple[Tensor, int]]:
        """The places that go in each batch, and how many of them are not padding."""
        places, size = torch.arange(count), self.batching.size
        if not padded:
            yield from ((part, len(part)) for part in places.tensor_split(math.ceil(count / size)))
            return
        for part in places.split(size):
            yield part[torch.arange(min(padded_size(len(part)), size)) % len(part)], len(part)

    def _start(self, rows: Tensor, count: int) -> _Packed:
        task, (x, y, target, key) = self._attack(rows), self._inputs(rows)
        state = task.search.start(x, key)
        for leaf in tree.leaves(state):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != x.shape[:1]:
                raise InputError(
                    f"The state of {self.work.plan.name} must hold only tensors with a row for "
                    f"each image, but holds {getattr(leaf, 'shape', leaf)!r}."
                )
        return _Packed(rows[:count], Batch(y, target, state, x.new_zeros(len(x))), task)


def _chunks(iterations: int) -> Iterator[tuple[int, int]]:
    """Short at first, when most examples fall, and then a fixed share of the search."""
    start, longest = 0, max(iterations // 10, 4)
    while start < iterations:
        stop = min(start + min(max(start, 2), longest), iterations)
        yield start, stop
        start = stop


def _passes(chunk: Sequence[Any]) -> Tensor:
    """The forward and backward passes that one run takes."""
    moves = [move for iteration in chunk for move in iteration]
    return torch.tensor([len(moves), sum(move.gradient for move in moves)])
