"""A group of runs that all processes work on together, and confirming what they find.

Here a *run* is one attempt of an attack on one example: one restart, toward one target.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ... import tree
from ...rows import per_row
from ...threats import ThreatModel
from ..engine.votes import MOST_VOTES
from .eight_bits import nearest_in_8_bits
from .finds import Find
from .work import Inputs, Tally, Work, empty_tally

_STRETCHES: tuple[float, ...] = 1.001, 1.0, 1.01, 1.05
"""A point on the boundary is moved out by the first of these that fools the unmodified model. The
first keeps the verdict from resting on rounding."""


class Group:
    """Some runs of a stage. A row is a place among them, and each process takes every nth row.

    Nothing outside the group changes, so it can be given up and begun again.

    Attributes:
        my_rows: The rows of this process.
        finds: Those of all processes so far, by example.
        measured: For each row, as in `Work`.
    """

    def __init__(self, work: Work, runs: Tensor) -> None:
        self.work = work
        self.context = work.context
        self.world = work.context.batching.world
        self.runs = runs
        self.example = work.example[runs]
        self.my_rows = torch.arange(len(runs))[self.world.rank :: self.world.size]
        self.finds: dict[int, Find] = {}
        self.measured = torch.full((len(runs),), math.nan)
        self.tally = empty_tally()

    @cached_property
    def _my_inputs(self) -> Inputs:
        return self.work.inputs(self.runs[self.my_rows])

    def inputs(self, rows: Tensor) -> Inputs:
        """What some of this process's rows start from."""
        places = (rows // self.world.size).to(self.world.device)
        return tree.map(lambda leaf: leaf[places], self._my_inputs)

    def together(self, step: Callable[[Tensor], list[Find]]) -> None:
        """Have every process call `step(tally) -> finds`, and take in the results of all."""

        def my_results() -> tuple[list[Find], Tensor]:
            tally = empty_tally()
            return step(tally), tally

        for finds, tally in self.context.batching.share(my_results):
            self.tally += tally
            for find in finds:
                if self.work.prefers(self.finds, find):
                    self.finds[find.example] = find

    def pending(self, rows: Tensor) -> Tensor:
        """The rows whose example is not yet broken by this run or an earlier one."""
        if self.work.plan.minimal:
            return rows
        pairs = zip(self.runs[rows].tolist(), self.example[rows].tolist(), strict=True)
        standing = [i not in self.finds or run < self.finds[i].run for run, i in pairs]
        return rows[torch.tensor(standing, dtype=torch.bool)]

    def confirm(
        self,
        rows: Tensor,
        points: Tensor,
        tally: Tensor,
        *,
        threat: ThreatModel | None = None,
        votes: int = MOST_VOTES,
    ) -> list[Find]:
        """The finds among these rows' points: those that are allowed, and break the model."""
        inputs, runs = self.inputs(rows), self.runs[rows]
        if threat is None:
            threat = self.work.threat_of(runs)
        finds, refused = self.context.verdicts.confirm(
            threat, inputs.x, inputs.y, points, runs, self.example[rows], votes
        )
        tally[Tally.REFUSED] += refused
        if self.context.keep == 0:
            return [find._replace(image=None) for find in finds]
        return finds

    def confirm_nearest(
        self, rows: Tensor, points: Tensor, tally: Tensor
    ) -> tuple[list[Find], Tensor]:
        """The finds for points on the boundary, and the other rows. This measures their radii."""
        finds: list[Find] = []
        verdicts, stretches = self.context.verdicts, _STRETCHES
        if verdicts.eight_bit and len(rows):
            inputs = self.inputs(rows)
            points = nearest_in_8_bits(inputs.x, points, partial(verdicts.broken, y=inputs.y))
            stretches = (1.0,)
        for stretch in stretches:
            if not len(rows):
                break
            x, threat = self.inputs(rows).x, self.work.threat_of(self.runs[rows])
            z = threat.clamp_to_box(torch.lerp(x, points, stretch))
            # Any distance is allowed, since the distance is what is measured.
            wide_enough = threat.with_radius(per_row(2 * threat.size(z - x), x))
            found = self.confirm(rows, z, tally, threat=wide_enough)
            finds += found
            radius_of_run = {find.run: find.norm for find in found}
            radii = [radius_of_run.get(run, math.nan) for run in self.runs[rows].tolist()]
            self.measured[rows] = torch.tensor(radii)
            left = self.measured[rows].isnan()
            rows, points = rows[left], points[left.to(points.device)]
        return finds, rows
