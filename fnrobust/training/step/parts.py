"""Cutting a batch into the parts of gradient accumulation, and joining them again."""

from collections.abc import Sequence

import torch

from ... import tree
from ...errors import InputError
from ...tree import Tree
from ...tree.types import Batch
from ..objectives.memory import checked_rows


def split_batch(batch: Batch, keys: Tree, count: int) -> list[tuple[Batch, Tree]]:
    """The parts, each with its keys.

    A part has every `count`-th example, so that it keeps the order of augmentation splits.
    """
    if len(batch.x) % count:
        raise InputError(f"A batch of {len(batch.x)} cannot be accumulated in {count} equal parts.")
    if count == 1:
        return [(batch, keys)]
    per_example = batch._replace(shared=None), keys
    parts = []
    for first in range(count):
        part, part_keys = _every_nth(per_example, first, count)
        parts.append((part._replace(shared=batch.shared), part_keys))
    return parts


def _every_nth(rows: Tree, first: int, count: int) -> Tree:
    return tree.map(lambda t: t[first::count].clone(), rows)


def interleave(parts: Sequence[Tree]) -> Tree:
    """The rows of the parts, in the order of the batch that they were cut from."""
    if len(parts) == 1:
        return parts[0]
    return tree.map(lambda *each: torch.stack(each, 1).flatten(0, 1), *parts)


def join_prepared(parts: Sequence[Batch], before: Batch) -> Batch:
    """The batch that an objective prepared in parts, with any field that it dropped put back."""
    if not all(isinstance(part, Batch) for part in parts):
        raise TypeError("An objective's prepare must return the batch, with its x_adv replaced.")
    batch = interleave([part._replace(position=None, shared=None) for part in parts])
    entries = {} if batch.memory is None else checked_rows(batch.memory, len(batch.x))
    return batch._replace(
        index=before.index if batch.index is None else batch.index,
        position=before.position,
        memory={**before.memory, **entries},
        shared=before.shared,
    )
