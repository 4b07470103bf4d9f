"""Running an attack over many examples, in full batches, on all processes.

A lane is one run of an attack on one example: one target and one restart. A sweep takes its
lanes in order, a cohort at a time, and passes over those whose example has fallen. A cohort goes
through the search in chunks of iterations. After each, claims of success are confirmed, and the
lanes that remain are repacked. Draws are keyed by example and run, and where two runs break one
example the earlier counts. So the outcome is that of running each lane alone, in order.
"""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random, tree
from .._errors import InputError
from ..attacks import ThreatModel, margin
from ..attacks._rows import pick, wide
from ..attacks._search import Search, State
from ..parallel import World
from ._journal import Journal, Record
from ._runner import Iteration, Lanes, Runner
from ._subject import Examples, Logits, true_float32
from ._suites import LOSSES, Plan

VOTES = 21
"""Passes over which a randomised model's prediction is the commonest."""

_COHORT = 4  # Batches on each process. More stay fuller, but an interruption loses more.
_GRAPH_SIZES = 4  # Sizes of batch for which CUDA graphs are recorded.

Batches = list[tuple[Tensor, Lanes]]
"""Lanes by number, each with their batch, which may be padded beyond them."""


class Find(NamedTuple):
    """A confirmed adversarial image, with the lane that found it and its audit."""

    lane: int
    example: int
    prediction: int
    norm: float
    low: float
    high: float
    image: Tensor | None


@dataclass
class Sweep:
    """Lanes in order, and what has come of them.

    Attributes:
        run: Each lane's target rank (from 0) times the plan's restarts, plus its restart.
        margin: If wanted, the margin at each lane's best point; NaN where it did not finish.
        cursor: The lanes before this are finished.
        tally: Seconds, forward passes, backward passes, and points refused as out of bounds.
    """

    name: str
    plan: Plan
    threat: ThreatModel
    example: Tensor
    run: Tensor
    margin: Tensor | None = None
    cursor: int = 0
    finds: dict[int, Find] = field(default_factory=dict)
    tally: Tensor = field(default_factory=lambda: torch.zeros(4, dtype=torch.float64))


@dataclass(kw_only=True)
class Engine:
    """Runs sweeps. Every process must make the same calls.

    Attributes:
        ranked: The classes of each clean image, likeliest first.
        exact: Runs the model as given, in true float32.
        quick: Runs the form that is searched first. A claim that `exact` does not confirm
            sends its lane to `exact`, to be run again.
        keep: How many adversarial images of a sweep to hold, lowest example numbers first.
    """

    examples: Examples
    ranked: Tensor
    exact: Runner
    quick: Runner
    classes: int
    randomised: bool
    batch_size: int
    seed: int
    world: World
    journal: Journal
    keep: int | None

    def finish(self, sweep: Sweep, report: Callable[[float], None]) -> None:
        """Restore what the journal has of a sweep, and run the rest."""
        self._restore(sweep)
        plan, total = sweep.plan, len(sweep.example)
        like = self.examples.images(torch.arange(1), self.world.device)
        searches: dict[bool, Search] = {}
        while sweep.cursor < total:
            began, start, before = time.perf_counter(), sweep.cursor, sweep.tally.clone()
            cohort = self._pending(sweep, torch.arange(start, total))
            # Lanes of one cohort share a search, and FAB's first run starts unlike its restarts.
            restarted = (sweep.run[cohort] % plan.restarts > 0) & plan.name.startswith("fab")
            alike = int((restarted == restarted[:1]).cumprod(0).sum())
            count = min(alike, _COHORT * self.batch_size * self.world.size)
            cohort, stop = cohort[:count], int(cohort[count]) if count < len(cohort) else total

            def reached(share: float, start: int = start, stop: int = stop) -> None:
                report((start + share * (stop - start)) / total)

            if count and plan.own:
                self._apply_own(sweep, cohort)
            elif count:
                if (kind := bool(restarted[0])) not in searches:
                    searches[kind] = plan.search(sweep.threat, like, kind)
                doubtful = self._search(sweep, searches[kind], cohort, self.quick, reached)
                if len(doubtful := self._pending(sweep, doubtful)):
                    self._search(sweep, searches[kind], doubtful, self.exact, lambda _: reached(1))
            sweep.cursor = stop
            sweep.tally[0] += time.perf_counter() - began
            record = {"span": torch.tensor([start, stop]), "tally": sweep.tally - before}
            if sweep.margin is not None:
                record["margin"] = sweep.margin[start:stop]
            self._save(sweep, record)
            report(stop / total)

    def _search(
        self,
        sweep: Sweep,
        search: Search,
        cohort: Tensor,
        runner: Runner,
        report: Callable[[float], None],
    ) -> Tensor:
        """Take a cohort through a search. Returns the lanes whose claims were not confirmed."""
        runner.begin(sweep.plan, sweep.threat, search)
        mine, doubtful = cohort[self.world.rank :: self.world.size], [cohort[:0]]
        batches = []
        for rows, count in self._batches(len(mine), runner):
            x, y, target, key = self._inputs(sweep, mine[rows])
            batches.append((mine[rows[:count]], Lanes(y, target, search.start(x, key))))
        for start, stop in _chunks(len(search.iterations)):
            chunk = search.iterations[start:stop]
            for i, (lanes, batch) in enumerate(batches):
                batches[i] = lanes, runner.advance(batch, chunk)
            claimed, points = _rows_of(batches, lambda state: state.fooled)
            finds, _ = self._confirm(sweep, claimed, points)
            unsure = claimed[:0] if runner is self.exact else claimed
            news = self.world.gather((finds, unsure, len(mine)))
            self._accept(sweep, [find for finds, _, _ in news for find in finds])
            doubtful += [unsure for _, unsure, _ in news]
            running = sum(count for _, _, count in news)
            sweep.tally[1:3] += running * _passes(sweep.plan, chunk, self.classes)
            left = self._pending(sweep, mine[~torch.isin(mine, unsure)])
            if len(left) < len(mine):
                batches, mine = self._repack(batches, left, runner), left
            report(stop / len(search.iterations))
            if not running:
                break
        if sweep.margin is not None:
            lanes, points = _rows_of(batches, lambda state: torch.ones_like(state.fooled))
            margins = torch.zeros(0)
            if len(lanes):
                _, y, target, _ = self._inputs(sweep, lanes)
                margins = margin(self.logits(points), y, target).cpu()
            for measured, values in self.world.gather((lanes, margins)):
                sweep.margin[measured] = values
        return torch.cat(doubtful).sort().values

    def _apply_own(self, sweep: Sweep, cohort: Tensor) -> None:
        """Run the user's attack, which cannot be stopped part of the way."""
        plan, finds, tally = sweep.plan, [], torch.zeros_like(sweep.tally)
        assert plan.own is not None

        def score(y: Tensor, target: Tensor | None, z: Tensor) -> Tensor:
            tally[1] += len(z)
            tally[2] += len(z) * (z.requires_grad and torch.is_grad_enabled())
            return LOSSES[plan.loss](self.exact.model(z), y, target)

        mine = cohort[self.world.rank :: self.world.size]
        with self.world.together():
            for lanes in mine.split(self.batch_size) if len(mine) else ():
                x, y, target, key = self._inputs(sweep, lanes)
                with torch.enable_grad():
                    z = plan.own(partial(score, y, target), x, key)
                if not isinstance(z, Tensor) or z.shape != x.shape:
                    raise InputError(f"{plan.name} must return images shaped like those it gets.")
                found, refused = self._confirm(sweep, lanes, z.detach().to(x))
                finds += found
                tally[3] += refused
        news = self.world.gather((finds, tally))
        self._accept(sweep, [find for finds, _ in news for find in finds])
        sweep.tally += sum(tally for _, tally in news)

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """The exact model's logits. A randomised one's are led by its votes over many passes."""
        with true_float32(self.world.device):
            parts = [
                _voted(self.exact.model, part, self.randomised) for part in x.split(self.batch_size)
            ]
        return torch.cat(parts)

    def _inputs(self, sweep: Sweep, lanes: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Each lane's image, label, target and key."""
        plan, device = sweep.plan, self.world.device
        example, run = sweep.example[lanes], sweep.run[lanes]
        stream = random.fold(random.key(self.seed), zlib.crc32(plan.stream.encode()))
        key = random.fold(random.fold(stream, example), run).to(device)
        target = self.ranked[example, 1 + run // plan.restarts].to(device) if plan.targets else None
        return (
            self.examples.images(example, device),
            self.examples.y[example].to(device),
            target,
            key,
        )

    def _pending(self, sweep: Sweep, lanes: Tensor) -> Tensor:
        """The lanes whose example has fallen neither to them nor to an earlier one."""
        first = torch.full((self.examples.n,), len(sweep.example))
        if sweep.finds:
            first[list(sweep.finds)] = torch.tensor([find.lane for find in sweep.finds.values()])
        return lanes[lanes < first[sweep.example[lanes]]]

    def _batches(self, count: int, runner: Runner) -> Iterator[tuple[Tensor, int]]:
        """The rows of each batch, and how many of them are not padding."""
        if not count:
            return
        if not runner.capture:
            parts = torch.arange(count).tensor_split(math.ceil(count / self.batch_size))
            yield from ((rows, len(rows)) for rows in parts)
            return
        for rows in torch.arange(count).split(self.batch_size):
            grain = math.ceil(self.batch_size / _GRAPH_SIZES)
            size = min(math.ceil(len(rows) / grain) * grain, self.batch_size)
            yield rows[torch.arange(size) % len(rows)], len(rows)

    def _repack(self, batches: Batches, left: Tensor, runner: Runner) -> Batches:
        if not len(left):
            return []
        held = torch.cat([lanes for lanes, _ in batches])
        joined = tree.map(
            lambda *leaves: torch.cat(
                [t[: len(b[0])] for t, b in zip(leaves, batches, strict=True)]
            ),
            *[batch for _, batch in batches],
        )
        places, repacked = torch.isin(held, left).nonzero().flatten(), []
        for rows, count in self._batches(len(left), runner):
            chosen = places[rows].to(self.world.device)
            repacked.append((left[rows[:count]], tree.map(lambda t, i=chosen: t[i], joined)))
        return repacked

    def _confirm(self, sweep: Sweep, lanes: Tensor, points: Tensor) -> tuple[list[Find], int]:
        """The points that are allowed and fool the exact model, and how many are not allowed."""
        if not len(lanes):
            return [], 0
        x, y, _, _ = self._inputs(sweep, lanes)
        z, allowed = _inside(sweep.threat, x, points)
        predicted = self.logits(z).argmax(1)
        columns = (
            lanes,
            sweep.example[lanes],
            predicted,
            sweep.threat.size(z.double() - x.double()),
            *z.flatten(1).aminmax(dim=1),
        )
        good = (allowed & (predicted != y)).cpu()
        rows = zip(*(column.cpu()[good].tolist() for column in columns), strict=True)
        images = z.cpu()[good]
        finds = [Find(*row, image.clone()) for row, image in zip(rows, images, strict=True)]  # type: ignore[call-arg]
        return finds, int((~allowed).sum())

    def _accept(self, sweep: Sweep, finds: list[Find]) -> None:
        for find in finds:
            if find.example not in sweep.finds or find.lane < sweep.finds[find.example].lane:
                sweep.finds[find.example] = find
        kept = self.keep if self.world.rank == 0 else 0
        for example in sorted(sweep.finds)[kept:] if finds and kept is not None else ():
            if sweep.finds[example].image is not None:
                sweep.finds[example] = sweep.finds[example]._replace(image=None)

    def _save(self, sweep: Sweep, record: Record) -> None:
        start, stop = record["span"].tolist()
        finds = [find for find in sweep.finds.values() if start <= find.lane < stop]
        record["finds"] = torch.tensor([find[:-1] for find in finds], dtype=torch.float64)
        record.update({f"image {f.example}": f.image for f in finds if f.image is not None})
        with self.world.together():
            self.journal.add(sweep.name, record)

    def _restore(self, sweep: Sweep) -> None:
        with self.world.together():
            records = list(self.journal.records(sweep.name))
        shared = [{k: t for k, t in r.items() if not k.startswith("image")} for r in records]
        shared = self.world.first(shared)
        for record in records or shared:
            start, sweep.cursor = record["span"].tolist()
            sweep.tally += record["tally"]
            if sweep.margin is not None:
                sweep.margin[start : sweep.cursor] = record["margin"]
            finds = [
                Find(int(lane), int(i), int(label), norm, low, high, record.get(f"image {int(i)}"))
                for lane, i, label, norm, low, high in record["finds"].tolist()
            ]
            self._accept(sweep, finds)


def _voted(model: Logits, x: Tensor, randomised: bool) -> Tensor:
    if not randomised:
        return model(x).float()
    passes = torch.stack([model(x).float() for _ in range(VOTES)])
    votes = torch.nn.functional.one_hot(passes.argmax(-1), passes.shape[-1]).sum(0)
    return votes + passes.softmax(-1).mean(0)


def _inside(threat: ThreatModel, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Points with their rounding error taken back, and which were allowed but for that."""
    delta = z.double() - x.double()
    size = threat.size(delta)
    allowed = (size <= threat.eps * 1.001 + 1e-6) & ((z >= 0) & (z <= 1)).flatten(1).all(1)
    exact = x + delta * wide((threat.eps / size).nan_to_num(0).clamp(max=1), x) * (1 - 1e-12)
    rounded = exact.float()
    too_far = (rounded.double() - x).abs() > (exact - x).abs()
    inside = torch.where(too_far, rounded.nextafter(x), rounded)
    return pick(allowed, pick(size <= threat.eps, z, inside), x), allowed


def _chunks(iterations: int) -> Iterator[tuple[int, int]]:
    """Short at first, when most examples fall, and then a fixed share of the search."""
    start, longest = 0, max(iterations // 10, 4)
    while start < iterations:
        stop = min(start + min(max(start, 2), longest), iterations)
        yield start, stop
        start = stop


def _passes(plan: Plan, chunk: Sequence[Iteration], classes: int) -> Tensor:
    """The forward and backward passes that one lane takes."""
    moves = [move for iteration in chunk for move in iteration]
    columns = classes if plan.name.startswith("fab") and not plan.targets else 1
    return plan.eot * torch.tensor([len(moves), columns * sum(move.gradient for move in moves)])


def _rows_of(batches: Batches, chosen: Callable[[State], Tensor]) -> tuple[Tensor, Tensor]:
    """Some lanes, and their best points."""
    lanes, points = [torch.zeros(0, dtype=torch.int64)], []
    for own, batch in batches:
        rows = chosen(batch.state)[: len(own)].nonzero().flatten()
        lanes.append(own[rows.cpu()])
        points.append(batch.state.best[rows])
    return torch.cat(lanes), torch.cat(points) if points else torch.zeros(0)
