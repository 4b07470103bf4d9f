"""Running a stage over many examples, in full batches, on all processes.

A stage takes its runs in order, a group at a time, and passes over those whose example has fallen.
Draws are keyed by example and attempt, and where two runs break one example the earlier counts. So
the outcome is that of making each run alone, in order. Each finished group is recorded in the
journal.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..engine.batching import GROUP
from ..engine.journal import Record
from .attacking import attack_group
from .finds import Find, as_record, from_record
from .group import Group
from .work import Tally, Work

_QUERIED_GROUPS = 4  # The fewest in a stage of queries, so that a failure loses only one.

OnProgress = Callable[[float, int], None]
"""Hears the finished share of a stage, and how many examples have fallen to it."""


def finish(work: Work, report: OnProgress) -> None:
    """Restore what the journal has of a stage, and run the rest. Every process must call this."""
    _restore(work)
    total = len(work.example)
    while work.cursor < total:
        start, began = work.cursor, time.perf_counter()
        group, stop = work.context.batching.retry(lambda: _run_next_group(work, report))
        group.tally[Tally.SECONDS] += time.perf_counter() - began
        record = {"span": torch.tensor([start, stop]), "tally": group.tally}
        if work.measured is not None:
            work.measured[group.runs] = group.measured
            record["margin"] = work.measured[start:stop]
        _accept(work, record, list(group.finds.values()))
        _save(work, record, [work.finds[example] for example in group.finds])
        report(stop / total, len(work.finds))


def _run_next_group(work: Work, report: OnProgress) -> tuple[Group, int]:
    """Make the next runs. Also returns the run at which the group after them begins."""
    start, total = work.cursor, len(work.example)
    runs, stop = _next_runs(work)
    group = Group(work, runs)

    def report_share(share: float) -> None:
        if work.plan.minimal:  # Its finds come after its last step.
            share *= 0.99
        report((start + share * (stop - start)) / total, len(work.finds) + len(group.finds))

    if len(runs):
        attack_group(group, report_share)
    return group, stop


def _next_runs(work: Work) -> tuple[Tensor, int]:
    """As many of the next runs as fill a group, and the run at which the group after begins."""
    batching, total = work.context.batching, len(work.example)
    room = GROUP * batching.size * batching.world.size
    if work.context.queried:
        room = min(room, max(math.ceil(total / _QUERIED_GROUPS), batching.world.size))
    # Read only a little ahead, so that the time does not grow with the square of the runs.
    runs, end = torch.arange(0), work.cursor
    while len(runs) <= room and end < total:
        ahead = torch.arange(end, min(end + 2 * room, total))
        runs = torch.cat([runs, ahead[~work.fallen[work.example[ahead]]]])
        end += len(ahead)
    # The runs of a group share a search, so it ends where their kind of start changes.
    random_start = work.needs_random_start(runs)
    changes = (random_start != random_start[:1]).nonzero().flatten()
    alike = int(changes[0]) if len(changes) else len(runs)
    count = min(alike, room)
    stop = int(runs[count]) if count < len(runs) else total
    return runs[:count], stop


def _accept(work: Work, record: Record, finds: list[Find]) -> None:
    """Add a finished group to the work."""
    start, stop = record["span"].tolist()
    work.cursor = stop
    # An older record has fewer kinds of count.
    work.tally[: len(record["tally"])] += record["tally"]
    if work.measured is not None:
        work.measured[start:stop] = record["margin"]
    if not work.plan.minimal:
        work.fallen[[find.example for find in finds]] = True
    for find in sorted(finds, key=lambda find: find.example):
        if work.prefers(work.finds, find):
            work.finds.add(find)


def _save(work: Work, record: Record, finds: list[Find]) -> None:
    context = work.context
    with context.batching.world.together():
        if context.journal.active:
            context.journal.add(work.name, {**record, **as_record(finds, context.store)})


def _restore(work: Work) -> None:
    """The first process reads the journal, and sends the others all of it but the images."""
    world = work.context.batching.world
    without_images = []
    with world.together():
        for record in work.context.journal.records(work.name):
            _accept(work, record, from_record(record))
            without_images.append({k: v for k, v in record.items() if not k.startswith("image")})
    without_images = world.first(without_images)
    if world.rank > 0:
        for record in without_images:
            _accept(work, record, from_record(record))
