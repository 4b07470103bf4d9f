"""Going through a data set in groups of batches, which the processes share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from ...speed.memory import Batching
from ..inputs.examples import LabelledImages
from .journal import Record

GROUP = 4
"""Batches that a process works on between two records. An interruption loses at most these."""


def in_groups(
    function: Callable[[Tensor, Tensor], Record],
    examples: LabelledImages,
    batching: Batching,
    *,
    start: int,
    finished: Callable[[Record, int], None],
    batches: int = GROUP,
) -> None:
    """Call `function(rows, x)` on all the examples from `start` on. Every process must call this.

    Args:
        function: Gives tensors on the CPU, with a row for each image.
        finished: Gets those of each group in order, and the number of examples that are then done.
        batches: How many each process has in a group.
    """
    world, done = batching.world, start

    def own_share(rows: Tensor, images: Iterator[Tensor]) -> list[tuple[Tensor, Record]]:
        own = rows[world.rank :: world.size]
        return [(part, function(part, next(images))) for part in batching.split(own)]

    def remaining_groups() -> None:
        nonlocal done
        rows = torch.arange(done, len(examples.y))
        # One reader serves all groups, so that it can read ahead.
        images = examples.batches(rows[world.rank :: world.size], batching.size, world.device)
        with closing(images):
            for group in rows.split(batches * batching.size * world.size):
                shares = batching.share(partial(own_share, group, images))
                parts = [part for share in shares for part in share]
                order = torch.cat([part_rows for part_rows, _ in parts]).argsort()
                record = concatenated([part_record for _, part_record in parts])
                done += len(group)
                finished({name: values[order] for name, values in record.items()}, done)

    if done < len(examples.y):
        batching.retry(remaining_groups)


def concatenated(records: Sequence[Record]) -> Record:
    """One record with the rows of all these."""
    return {name: torch.cat([record[name] for record in records]) for name in records[0]}
