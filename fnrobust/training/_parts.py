"""Cutting a batch into the parts of gradient accumulation, and joining them again."""

from collections.abc import Sequence

import torch

from .. import tree
from ..errors import InputError
from ..tree import Tree
from ..tree.types import Batch
from .objectives.remembering import check_rows, with_fields


def in_parts(batch: Batch, keys: Tree, count: int) -> list[tuple[Batch, Tree]]:
    """Every k-th example, so that each part keeps the order of augmentation splits."""
    if len(batch.x) % count:
        raise InputError(f"A batch of {len(batch.x)} cannot be accumulated in {count} equal parts.")
    if count == 1:
        return [(batch, keys)]
    rows = _with_shared(batch, None), keys
    parts = [tree.map(lambda t, i=i: t[i::count].clone(), rows) for i in range(count)]
    shared = batch.shared if isinstance(batch, Batch) else None
    return [(_with_shared(part, shared), part_keys) for part, part_keys in parts]


def interleaved(parts: Sequence[Tree]) -> Tree:
    """The rows of the parts, in the order of the batch that they were cut from."""
    if len(parts) == 1:
        return parts[0]
    return tree.map(lambda *each: torch.stack(each, 1).flatten(0, 1), *parts)


def rejoined(parts: Sequence[Batch], before: Batch) -> Batch:
    """The batch that an objective prepared in parts, with any field that it dropped put back."""
    if not all(isinstance(part, Batch) for part in parts):
        raise TypeError("An objective's prepare must return the batch, with its x_adv replaced.")
    batch = interleaved([_with_shared(part, None) for part in parts])
    batch = batch._replace(index=before.index) if batch.index is None else batch
    if not isinstance(before, Batch):
        return batch
    memory = batch.memory if isinstance(batch, Batch) else None
    memory = {**before.memory, **check_rows({} if memory is None else memory, len(batch.x))}
    return with_fields(batch.at(before.position), memory=memory, shared=before.shared)


def _with_shared(batch: Batch, shared: Tree) -> Batch:
    return with_fields(batch, shared=shared) if isinstance(batch, Batch) else batch
