"""Running an attack over many examples, in full batches, on all processes.

A lane is one run of an attack on one example: one target and one restart. A sweep takes its
lanes in order, a cohort at a time, and passes over those whose example has fallen. A cohort goes
through the search in chunks of iterations. After each, claims of success are confirmed, and the
lanes that remain are repacked. Draws are keyed by example and run, and where two runs break one
example the earlier counts. So the outcome is that of running each lane alone, in order.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import InputError
from ..attacks import ThreatModel, margin
from ..attacks._search import Search
from ..parallel import World
from ._journal import Journal
from ._runner import Lanes, Runner
from ._subject import Examples
from ._suites import LOSSES, Plan

VOTES = 21
"""Passes over which a randomised model's prediction is the commonest."""

_COHORT = 4  # Batches on each process. More stay fuller, but an interruption loses more.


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
        for rows in self._batches(len(mine), runner):
            x, y, target, key = self._inputs(sweep, mine[rows])
            batches.append((mine[rows], Lanes(y, target, search.start(x, key))))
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
            sweep.tally[1:3] += running * self._passes(sweep.plan, chunk)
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
