"""Many runs at once: stacked with vmap on each device, and the stacks spread over devices."""

import itertools
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any

import torch

from .. import tree
from .._errors import InputError, check_range
from ..models import functional
from ..parallel import World, pick_device
from ._console import Console
from ._experiment import Experiment, Run
from ._folder import STATE
from ._loop import Resume, opened
from ._member import Member
from ._remote import joined, reached
from ._signals import Request, stop_requests
from ._stack import Diverged, Stack
from ._summary import summarise

MAX_MEMBERS = 1024

_MEMORY_SHARE = 0.6


def sweep(
    make: Callable[[dict[str, Any]], Experiment],
    grid: Mapping[str, Sequence[Any]],
    out: str | PathLike[str],
    *,
    resume: Resume = False,
    max_stack: int = 16,
    world: World | None = None,
    progress: bool = True,
) -> dict[str, Run]:
    """Train `make(point)` for each point of a grid, each in an ordinary run folder under `out`.

    Members share a stack if they have the same `method` object, architecture, loader shape,
    epochs and execution, in float32. So let them differ in `seed`, initial weights and
    `settings`. One that diverges is recorded as failed, and the others go on. At the end, `out`
    gets a table and a plot of the means over seeds.

    Args:
        grid: The values of each axis. An axis named `seed` or `….seed` is averaged over.
        max_stack: The most members in a stack. Fewer are taken if memory is short.
        world: Each process trains whole stacks, by itself.

    Returns:
        Every member's run, by the name of its folder.
    """
    check_range("max_stack", max_stack, at_least=1)
    world, out = world or World(device=pick_device(None)), str(out)
    points = _points(grid)
    with world.together():
        experiments = {name: make(point) for name, point in points.items()}
        if world.rank == 0:
            _check_folders(out, list(points), resume)
    stacks = world.first(_stacks(experiments, max_stack, world) if world.rank == 0 else [])
    console, runs = Console(progress), {}
    with stop_requests() as request, world.together():
        for names in stacks[world.rank :: world.size]:
            console.say(f"Training {'together: ' * (len(names) > 1)}{', '.join(names)}")
            group = {name: experiments[name] for name in names}
            runs.update(_train(group, out, World(device=world.device), request, console))
    finished = {name: run for share in world.gather(runs) for name, run in share.items()}
    runs = {name: finished[name] for name in points}
    with world.together():
        if world.rank == 0:
            console.say(summarise(points, runs, out))
    return runs


def folder_name(point: Mapping[str, Any]) -> str:
    return re.sub(r"[^\w.=,+-]+", "_", ",".join(f"{k}={v}" for k, v in point.items()))


def _points(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """The points of a grid, by the names of their folders."""
    count = torch.Size(map(len, grid.values())).numel()
    if not grid or not 1 <= count <= MAX_MEMBERS:
        raise InputError(
            f"A sweep must have 1 to {MAX_MEMBERS} members, but this grid has {count * bool(grid)}."
        )
    points = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        if (name := folder_name(point)) in points:
            raise InputError(f"The grid has the point {name} twice.")
        points[name] = point
    return points


def _check_folders(out: str, names: list[str], resume: Resume) -> None:
    with reached(out) as (store, root):
        started = [name for name in names if store.exists(joined(joined(root, name), STATE))]
        summarised = store.exists(joined(root, "summary.json"))
    if resume is True and not started:
        raise InputError(f"There is nothing to resume in {out}: it holds none of these runs.")
    if summarised and not started:
        raise InputError(f"{out} already holds the summary of another sweep. Choose another --out.")
    if started and not resume:
        raise InputError(
            f"{out} already holds a sweep. Continue it with --resume, or choose another --out."
        )


def _stacks(experiments: Mapping[str, Experiment], limit: int, world: World) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name, experiment in experiments.items():
        groups.setdefault(_signature(experiment) or name, []).append(name)
    stacks = []
    for names in groups.values():
        size = min(limit, -(-len(experiments) // world.size), len(names))
        size = min(size, _fitting(experiments[names[0]], world)) if size > 1 else 1
        count = -(-len(names) // size)
        stacks += [names[i::count] for i in range(count)]
    return sorted(stacks, key=len, reverse=True)


def _signature(experiment: Experiment) -> Hashable:
    """What members must share to be stacked, or None for one that cannot be."""
    loader, module = experiment.loader, experiment.module
    if experiment.execution.precision != "float32":
        return None
    layers = [(type(layer), _constants(vars(layer))) for layer in module.modules()]
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return (
        id(experiment.method),
        tuple(experiment.settings),
        (experiment.epochs, experiment.execution, experiment.deterministic),
        (loader.batch_size, loader.steps_per_epoch, loader.preprocess, loader.augment, loader.mean),
        tuple((kind.__qualname__, constants) for kind, constants in layers),
        tuple((name, t.shape, t.dtype, t.requires_grad) for name, t in tensors),
    )


def _constants(attributes: dict[str, Any]) -> str:
    plain = (int, float, str, tuple, list)
    return repr({k: v for k, v in attributes.items() if isinstance(v, plain) and k != "training"})


def _fitting(experiment: Experiment, world: World) -> int:
    """How many members fit in memory, from the activations of a pass over two images."""
    model, loader, saved = functional(experiment.module), experiment.loader, []
    x = torch.zeros(2, loader.preprocess.channels, *loader.size_at(experiment.epochs))
    x = x.to(tree.leaves(model.params)[0].device).requires_grad_()
    weights = sum(t.nbytes for t in tree.leaves((model.params, model.buffers)))

    def note(tensor: torch.Tensor) -> None:
        saved.append(tensor.nbytes * (tensor.requires_grad))

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: x):
        model.apply(model.params, model.buffers, x)
    images = loader.batch_size * loader.augment.splits / experiment.execution.accumulate
    # An objective may hold two passes, and a state has up to five copies of the weights, twice.
    each = 3 * sum(saved) / 2 * images + 12 * weights
    if world.device.type == "cuda":
        free = torch.cuda.mem_get_info(world.device)[0]
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // world.size
    return max(int(_MEMORY_SHARE * free / each), 1)


def _train(
    experiments: Mapping[str, Experiment],
    out: str,
    world: World,
    request: Request,
    console: Console,
) -> dict[str, Run]:
    """Train members that can share a graph, in as few stacks as their saved states allow."""
    runs, queue = {}, [list(experiments)]
    while queue:
        members = {
            name: Member(
                experiments[name],
                joined(out, name),
                world,
                partial(console.say, prefix=f"{name}: "),
            )
            for name in queue.pop(0)
        }
        with opened(list(members.values()), "if-exists"):
            places = {n: (m.history.step, len(m.history.rows)) for n, m in members.items()}
            behind = [name for name, place in places.items() if place == min(places.values())]
            queue += [rest] if (rest := [name for name in members if name not in behind]) else []
            try:
                Stack([members[name] for name in behind], world, request, console).train()
            except Diverged as error:
                failed = [name for name in behind if members[name] in error.members]
                queue += [rest] if (rest := [name for name in behind if name not in failed]) else []
                if len(failed) > 1:  # A kernel may have spread one member's NaN to its neighbours.
                    queue += [[name] for name in failed]
                    continue
                members[failed[0]].say(str(error), warning=True)
                runs[failed[0]] = members[failed[0]].result(with_state=False, failure=str(error))
            else:
                runs.update({name: members[name].result(with_state=False) for name in behind})
    return runs
