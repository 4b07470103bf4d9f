"""Running an attack over many examples, in full batches, on all processes.

A run is the attack on one example, with one target and one restart. A stage takes its runs in
order, a group at a time, and passes over those whose example has fallen. Draws are keyed by example
and attempt, and where two runs break one example the earlier counts. So the outcome is that of
making each run alone, in order. Each finished group is recorded in the journal.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine.batching import GROUP, Batching
from ..engine.journal import Journal, Record
from ..inputs.examples import Examples
from ..inputs.outputs import Outputs
from .group import Group, Tally, Work
from .runner import Runner
from .verdicts import Find, Judge, Store

Report = Callable[[float, int], None]
"""Hears the finished share of a stage, and how many examples have fallen to it."""


@dataclass(kw_only=True)
class Engine:
    """Runs stages. Every process must make the same calls.

    Attributes:
        exact: Runs the model as given, in true float32.
        quick: Runs the form that is searched first. A claim that the judge does not confirm
            sends its run to `exact`, to be made again.
        keep: How many adversarial images of a stage to hold, lowest example numbers first.
        clean: The largest logits of each clean image, in falling order.
        ranked: Their classes.
        suspect: The model is known to mask its gradients, or to be random.
        outputs: What the judge's outputs are. The runners and `clean` have them as logits.
        refusal: What to say to a function of the user's that asks for a gradient, if there is none.
        budget: Scales the passes of the suites that choose how to spend them.
    """

    examples: Examples
    judge: Judge
    exact: Runner
    quick: Runner
    classes: int
    batching: Batching
    seed: int
    journal: Journal
    store: Store
    keep: int | None
    clean: Tensor = field(repr=False)
    ranked: Tensor = field(repr=False)
    suspect: bool
    outputs: Outputs
    refusal: str | None
    budget: float

    def finish(self, work: Work, report: Report) -> None:
        """Restore what the journal has of a stage, and run the rest."""
        self._restore(work)
        total = len(work.example)
        while (start := work.cursor) < total:
            began = time.perf_counter()
            group, stop = self.batching.retry(lambda: self._next_group(work, report))
            group.tally[Tally.SECONDS] += time.perf_counter() - began
            record = {"span": torch.tensor([start, stop]), "tally": group.tally}
            if work.margin is not None:
                work.margin[group.runs] = group.margin
                record["margin"] = work.margin[start:stop]
            self._accept(work, record, list(group.finds.values()))
            self._save(work, record, [work.finds[example] for example in group.finds])
            report(stop / total, len(work.finds))

    def _next_group(self, work: Work, report: Report) -> tuple[Group, int]:
        """Make the next runs. Also returns the run at which the group after them begins."""
        start, total = work.cursor, len(work.example)
        room = GROUP * self.batching.size * self.batching.world.size
        runs, end = torch.arange(0), start
        while len(runs) <= room and end < total:
            ahead = torch.arange(end, end := min(end + 2 * room, total))
            runs = torch.cat([runs, ahead[~work.fallen[work.example[ahead]]]])
        # The runs of a group share a search, and FAB's first run starts unlike its restarts.
        restart = work.attempt[runs] % work.plan.restarts > 0
        restart &= work.plan.kind.family == "boundary"
        count = min(int((restart == restart[:1]).cumprod(0).sum()), room)
        stop = int(runs[count]) if count < len(runs) else total
        group = Group(self, work, runs[:count], bool(restart[:1].any()))

        def reached(share: float) -> None:
            share *= 0.99 if work.plan.minimal else 1  # Its finds come after its last step.
            report((start + share * (stop - start)) / total, len(work.finds) + len(group.finds))

        if count:
            group.run(reached)
        return group, stop

    def _accept(self, work: Work, record: Record, finds: list[Find]) -> None:
        start, work.cursor = record["span"].tolist()
        work.tally[: len(record["tally"])] += record["tally"]
        if work.margin is not None:
            work.margin[start : work.cursor] = record["margin"]
        work.fallen[[find.example for find in finds]] = not work.plan.minimal
        for find in sorted(finds, key=lambda find: find.example):
            if work.prefers(work.finds, find):
                work.finds.add(find)

    def _save(self, work: Work, record: Record, finds: list[Find]) -> None:
        with self.batching.world.together():
            if self.journal.active:
                table = torch.tensor([find[:-1] for find in finds], dtype=torch.float64)
                kept = [(find.example, find.image) for find in finds if find.image is not None]
                images = {f"image {i}": self.store.get(image) for i, image in kept}
                self.journal.add(work.name, {**record, "finds": table, **images})

    def _restore(self, work: Work) -> None:
        world, shared = self.batching.world, []

        def accept(record: Record) -> None:
            finds = [
                Find(int(run), int(i), int(label), norm, low, high, record.get(f"image {int(i)}"))
                for run, i, label, norm, low, high in record["finds"].tolist()
            ]
            self._accept(work, record, finds)

        with world.together():
            for record in self.journal.records(work.name):
                accept(record)
                shared.append({k: t for k, t in record.items() if not k.startswith("image")})
        shared = world.first(shared)
        for record in shared if world.rank else ():
            accept(record)
