"""Making, reading and writing what an objective keeps from step to step."""

from __future__ import annotations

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
from .protocols import Memory, Objective, ObjectiveState, Sizes


def teacher_of(objective: Objective, model: Model) -> Model | None:
    """The objective's teacher as a `Model`. For "initial" that is `model` itself."""
    teacher = objective.teacher
    if teacher is None or isinstance(teacher, Model):
        return teacher
    if isinstance(teacher, nn.Module):
        return functional(teacher)
    if isinstance(teacher, str) and teacher == "initial":
        return model
    raise InputError(f'The teacher must be an nn.Module or "initial", but is {teacher!r}.')


def replays_of(objective: Objective) -> int:
    """The steps in a row that take one batch."""
    replays = objective.replays
    if not isinstance(replays, int) or replays < 1:
        raise InputError(f"An objective's replays are a whole number from 1 on, not {replays!r}.")
    return replays


def memory_bytes(objective: Objective, sizes: Sizes) -> int:
    """The size of what an objective keeps for all the examples."""
    if objective.memory is None or sizes.examples is None:
        return 0
    row = tree.leaves(objective.memory(sizes))
    return sizes.examples * sum(torch.as_tensor(value).nbytes for value in row)


def initial_objective_state(
    objective: Objective,
    sizes: Sizes | None,
    teacher: tuple[Weights, Weights] | None,
    device: torch.device,
) -> ObjectiveState:
    if (objective.shared is None) != (objective.update is None):
        raise InputError("An objective's shared state needs both `shared` and `update`.")
    if objective.memory is None and objective.shared is None:
        return ObjectiveState({}, None, teacher)
    if sizes is None:
        raise InputError("This objective keeps a state, so make_trainer needs `sizes`.")

    def on_device(value: Any) -> Tensor:
        return torch.as_tensor(value).detach().to(device, copy=True)

    first_row = {} if objective.memory is None else _checked_dict(objective.memory(sizes))
    memory = {}
    for name, value in first_row.items():
        if not sizes.examples:
            raise InputError(
                "This objective remembers each example, but the data is a stream, in which "
                "examples have no positions. Give a Dataset, arrays or files."
            )
        row = on_device(value)
        memory[name] = row.expand(sizes.examples, *row.shape).contiguous()
    shared = None if objective.shared is None else objective.shared(sizes)
    return ObjectiveState(memory, tree.map(on_device, shared), teacher)


def recall(kept: ObjectiveState, batch: Batch) -> Batch:
    """The batch with the memory of its examples, and the shared state."""
    if kept.memory and batch.position is None:
        raise InputError(
            "This objective remembers each example, so its batches need positions. Use "
            "`loader.batches(positions=True)`, or `batch.at(position)`."
        )
    memory = {name: table[batch.position] for name, table in kept.memory.items()}
    return batch._replace(memory=memory, shared=kept.shared)


def checked_rows(memory: Any, count: int) -> Memory:
    """The entries that an objective returned, detached. Each must have `count` rows."""
    for name, value in _checked_dict(memory).items():
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            examples = counted(count, "example")
            raise InputError(f"The memory's {name!r} must have a row for each of {examples}.")
    return {name: value.detach() for name, value in memory.items()}


def write_back(
    objective: Objective,
    kept: ObjectiveState,
    batches: Sequence[Batch],
    memories: Sequence[Memory],
    *,
    finite: Tensor | None,
    world: World,
    donate: bool,
) -> ObjectiveState:
    """The objective's state after a step, from the memory of each of its batches.

    Args:
        finite: If this is false, float16 skipped the step, and the state stays as it was.
        donate: Write into the tables of `kept`, and not into copies of them.
    """
    # `update` sees every entry. Otherwise only those that are kept need to be gathered.
    has_update = objective.update is not None
    names = [name for name in memories[0] if has_update or name in kept.memory]
    position, memory = _whole_batch(batches, memories, names, world)

    shared = kept.shared
    if objective.update is not None:
        shared = tree.map(_cast_like, kept.shared, objective.update(kept.shared, memory))
        if finite is not None:
            shared = tree.where(finite, shared, kept.shared)

    tables = dict(kept.memory)
    written = [name for name in tables if name in memory]
    if written:
        # An example may come twice. Each place then writes the row of the first, so the order of
        # writing does not matter.
        first_place = (position[:, None] == position).to(torch.uint8).argmax(1)
        write = Tensor.index_put_ if donate else Tensor.index_put
        for name in written:
            old_rows = tables[name][position]
            rows = _cast_like(old_rows, memory[name][first_place], name)
            if finite is not None:
                rows = torch.where(finite, rows, old_rows)
            tables[name] = write(tables[name], (position,), rows)
    return ObjectiveState(tables, shared, kept.teacher)


def gather_rows(rows: Tree, world: World) -> Tree:
    """The rows of every process, in the order of the ranks. This compiles."""
    if world.size == 1:
        return rows

    def padded(t: Tensor) -> Tensor:
        parts = [t if rank == world.rank else torch.zeros_like(t) for rank in range(world.size)]
        return torch.cat(parts)

    return world.sum(tree.map(padded, rows))


def _whole_batch(
    batches: Sequence[Batch], memories: Sequence[Memory], names: list[str], world: World
) -> tuple[Tensor, Memory]:
    """The positions and the named entries of all batches and processes, ordered by their index."""
    rows = [
        (batch.index, batch.position, {name: memory[name] for name in names})
        for batch, memory in zip(batches, memories, strict=True)
    ]
    own_rows = rows[0] if len(rows) == 1 else tree.map(lambda *parts: torch.cat(parts), *rows)
    index, position, memory = gather_rows(own_rows, world)
    order = index.argsort(stable=True)
    return tree.map(lambda t: t[order], (position, memory))


def _checked_dict(memory: Any) -> dict[str, Any]:
    if not isinstance(memory, dict):
        raise InputError(f"An objective's memory is a dictionary, not {type(memory).__name__}.")
    return memory


def _cast_like(old: Tensor, new: Tensor, name: str = "shared state") -> Tensor:
    if old.shape != new.shape:
        raise InputError(
            f"The objective's {name} must keep the shape {(*old.shape,)}, but got {(*new.shape,)}."
        )
    return new.to(old.dtype)
