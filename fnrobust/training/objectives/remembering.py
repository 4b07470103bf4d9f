"""Making, reading and writing the state of a `Objective`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import tree
from ...errors import InputError
from ...models import Model, functional
from ...parallel import World
from ...tree import Tree
from ...tree.types import Batch, Weights
from ...words import counted
from .protocols import Objective, ObjectiveState, Sizes

Memory = dict[str, Tensor]


def teacher_of(objective: Any, model: Model) -> Model | None:
    teacher = objective.teacher if isinstance(objective, Objective) else None
    if teacher is None or isinstance(teacher, Model):
        return teacher
    if isinstance(teacher, nn.Module):
        return functional(teacher)
    if not (isinstance(teacher, str) and teacher == "initial"):
        raise InputError(f'The teacher must be an nn.Module or "initial", but is {teacher!r}.')
    return model


def replays_of(objective: Any) -> int:
    """The steps in a row that take one batch."""
    replays = objective.replays if isinstance(objective, Objective) else 1
    if not isinstance(replays, int) or replays < 1:
        raise InputError(f"An objective's replays are a whole number from 1 on, not {replays!r}.")
    return replays


def memory_bytes(objective: Any, sizes: Sizes) -> int:
    """The size of what an objective keeps for all the examples."""
    if not (isinstance(objective, Objective) and objective.memory and sizes.examples):
        return 0
    row = tree.leaves(objective.memory(sizes))
    return sizes.examples * sum(torch.as_tensor(value).nbytes for value in row)


def initial(
    objective: Objective,
    sizes: Sizes | None,
    teacher: tuple[Weights, Weights] | None,
    device: torch.device,
) -> ObjectiveState:
    if (objective.shared is None) != (objective.update is None):
        raise InputError("An objective's shared state needs both `shared` and `update`.")
    if sizes is None and (objective.memory or objective.shared):
        raise InputError("This objective keeps a state, so make_trainer needs `sizes`.")
    first = objective.memory(sizes) if objective.memory and sizes else {}
    if not isinstance(first, dict):
        raise InputError(f"An objective's memory is a dictionary, not {type(first).__name__}.")
    count = sizes and sizes.examples
    if first and not count:
        raise InputError(
            "This objective remembers each example, but the data is a stream, in which examples "
            "have no positions. Give a Dataset, arrays or files."
        )

    def placed(value: Any) -> Tensor:
        return torch.as_tensor(value).detach().to(device, copy=True)

    rows = {name: placed(value) for name, value in first.items()}
    memory = {name: row.expand(count, *row.shape).contiguous() for name, row in rows.items()}  # type: ignore[arg-type]
    shared = objective.shared(sizes) if objective.shared and sizes else None
    return ObjectiveState(memory, tree.map(placed, shared), teacher)


def recalled(kept: ObjectiveState, batch: Batch) -> Batch:
    """The batch with the rows of its examples."""
    if kept.memory and batch.position is None:
        raise InputError(
            "This objective remembers each example, so its batches need positions. Use "
            "`loader.batches(positions=True)`, or `batch.at(position)`."
        )
    memory = {name: table[batch.position] for name, table in kept.memory.items()}
    return with_fields(batch, memory=memory)


def with_fields(batch: Any, **fields: Any) -> Batch:
    """`_replace`, for the fields that only a batch with positions has."""
    return batch._replace(**fields)


def check_rows(memory: Any, count: int) -> Memory:
    """Refuse entries that could not be cut into parts, gathered or stored."""
    if not isinstance(memory, dict):
        raise InputError(f"An objective's memory is a dictionary, not {type(memory).__name__}.")
    for name, value in memory.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            examples = counted(count, "example")
            raise InputError(f"The memory's {name!r} must have a row for each of {examples}.")
    return {name: value.detach() for name, value in memory.items()}


def remembered(
    objective: Objective,
    kept: ObjectiveState,
    batches: Sequence[Batch],
    memories: Sequence[Memory],
    finite: Tensor | None,
    world: World,
    donate: bool,
) -> ObjectiveState:
    """The state after a step, from each batch's memory. It stays as it was unless `finite`."""
    if not (kept.memory or objective.update):
        return kept
    names = [name for name in memories[0] if objective.update or name in kept.memory]
    each = [
        (batch.index, batch.position, {name: memory[name] for name in names})
        for batch, memory in zip(batches, memories, strict=True)
    ]
    own = each[0] if len(each) == 1 else tree.map(lambda *parts: torch.cat(parts), *each)
    index, position, memory = of_all_processes(own, world)
    order = index.argsort(stable=True)
    position, memory = tree.map(lambda t: t[order], (position, memory))
    shared = kept.shared
    if objective.update is not None:
        shared = tree.map(_alike, kept.shared, objective.update(kept.shared, memory))
        shared = shared if finite is None else tree.where(finite, shared, kept.shared)
    tables = dict(kept.memory)
    if written := [name for name in tables if name in memory]:
        # Every place of an example writes the same row, so the order of writing does not matter.
        first = (position[:, None] == position).to(torch.uint8).argmax(1)
    for name in written:
        rows = _alike(tables[name][position], memory[name][first], name)
        rows = rows if finite is None else torch.where(finite, rows, tables[name][position])
        write = Tensor.index_put_ if donate else Tensor.index_put
        tables[name] = write(tables[name], (position,), rows)
    return ObjectiveState(tables, shared, kept.teacher)


def _alike(old: Tensor, new: Tensor, name: str = "shared state") -> Tensor:
    if old.shape != new.shape:
        raise InputError(
            f"The objective's {name} must keep the shape {(*old.shape,)}, but got {(*new.shape,)}."
        )
    return new.to(old.dtype)


def of_all_processes(rows: Tree, world: World) -> Tree:
    """The rows of every process, in the order of the ranks. This compiles."""
    if world.size == 1:
        return rows

    def padded(t: Tensor) -> Tensor:
        parts = [t if rank == world.rank else torch.zeros_like(t) for rank in range(world.size)]
        return torch.cat(parts)

    return world.sum(tree.map(padded, rows))
