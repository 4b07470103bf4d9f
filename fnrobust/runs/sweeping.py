"""Many runs at once: stacked with vmap on each device, and the stacks spread over devices."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from .. import tree
from ..errors import InputError, check_range
from ..parallel import World, pick_device
from ._console import Console
from ._loop import Diverged, Loop, Resume, opened
from ._member import Member
from ._memory import room_on, saved_bytes
from ._plan import Plan
from ._result import Run, Sweep
from ._speed_ups import Unstackable
from .experiment import Experiment, as_resumed
from .identity import Contents
from .likeness import architecture, definition
from .signals import Interrupted, Request, stop_requests
from .storage.folder import holds_run
from .storage.remote import joined, read_file
from .summary import summarise

MAX_MEMBERS = 1024

_MEMORY_SHARE = 1.0
"""Of the memory that there is room to plan with."""

_CRASH_EPOCHS = 2
"""How far apart a crash can leave the saved states of one stack."""


def sweep(
    make: Callable[[dict[str, Any]], Experiment],
    grid: Mapping[str, Sequence[Any]],
    out: str | PathLike[str],
    *,
    resume: Resume = False,
    max_stack: int = 16,
    world: World | None = None,
    progress: bool = True,
) -> Sweep:
    """Train `make(point)` for each point of a grid, each in an ordinary run folder under `out`.

    Members share a stack if they have the same architecture, loader shape, epochs and execution,
    in float32, and their methods have the same code and capture the same values. So let them
    differ in `seed`, initial weights and `settings`. Members whose step does not run under vmap
    train in turn. One that diverges is recorded as failed, and the others go on. At the end, `out`
    gets a table and a plot of the means over seeds.

    Args:
        grid: The values of each axis. An axis named `seed` or `….seed` is averaged over.
        max_stack: The most members in a stack. Fewer are taken if memory is short.
        world: Each process trains whole stacks, by itself.

    Returns:
        Every member's run, by the name of its folder.
    """
    world = world or World(device=pick_device(None))
    how = {"resume": resume, "max_stack": max_stack, "world": world, "progress": progress}
    return run_sweep(make, grid, str(out), **how)  # type: ignore[arg-type]


def run_sweep(
    make: Callable[[dict[str, Any]], Experiment],
    grid: Mapping[str, Sequence[Any]],
    out: str,
    *,
    resume: Resume,
    max_stack: int,
    world: World,
    progress: bool,
    during: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Sweep:
    """`sweep`, with a context that rank 0 enters once the members and the folder are checked."""
    check_range("max_stack", max_stack, at_least=1)
    points, console, runs = points_of(grid), Console(progress), {}
    stop: Interrupted | None = None
    with ExitStack() as held:
        with world.together():
            experiments = {
                name: as_resumed(make(point), joined(out, name), resume)
                for name, point in points.items()
            }
            if world.rank == 0:
                _check_folders(out, list(points), resume)
                stacks = _stacks(experiments, max_stack, world)
        stacks = world.first(stacks if world.rank == 0 else [])
        with stop_requests() as request, world.together():
            if world.rank == 0:
                held.enter_context(during())
            try:
                for names in stacks[world.rank :: world.size]:
                    group = {name: experiments[name] for name in names}
                    runs.update(_train(group, out, World(device=world.device), request, console))
            except Interrupted as error:
                stop = error
        for stopped in filter(None, world.gather(stop)):  # Also where a process was done already.
            raise stopped
    finished = {name: run for share in world.gather(runs) for name, run in share.items()}
    runs = {
        name: replace(finished[name], architecture=None if each.spec else each.module)
        for name, each in experiments.items()
    }
    table, plot = "", None
    with world.together():
        if world.rank == 0:
            console.say(table := summarise(points, runs, out))
            plot = read_file(joined(out, "summary.svg"))
    return Sweep(runs, out, *world.first((table, plot or b"")))


def folder_name(point: Mapping[str, Any]) -> str:
    return re.sub(r"[^\w.=,+-]+", "_", ",".join(f"{k}={v}" for k, v in point.items()))


def points_of(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """The points of a grid, by the names of their folders."""
    count = math.prod(map(len, grid.values()))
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
    started = any(holds_run(joined(out, name)) for name in names)
    summarised = read_file(joined(out, "summary.json")) is not None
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
        # This refuses a group that cannot train before any other has trained.
        plan = Plan(experiments[names[0]], World(device=world.device))
        size = min(size, _fitting(plan, world)) if size > 1 else 1
        count = -(-len(names) // size)
        stacks += [names[i::count] for i in range(count)]
    return sorted(stacks, key=len, reverse=True)


def _signature(experiment: Experiment) -> Hashable:
    """What members must share to be stacked, or None for one that cannot be."""
    loader, execution = experiment.loader, experiment.execution
    if (
        execution.precision != "float32"
        or execution.attack_precision != "same"
        or execution.recompute
        or execution.ema_on_cpu
    ):
        return None
    return (
        definition(experiment.method),
        tuple(experiment.settings),
        (experiment.epochs, execution, tuple(experiment.automatic), experiment.deterministic),
        (loader.batch_size, loader.steps_per_epoch, loader.examples),
        (loader.preprocess, loader.augment, loader.mean),
        architecture(experiment.module),
    )


def _fitting(plan: Plan, world: World) -> int:
    """How many members fit in memory, from the activations of a pass over two images."""
    experiment, loader, model = plan.experiment, plan.experiment.loader, plan.model
    x = tree.leaves(model.params)[0].new_zeros(2, *plan.shape)
    params = tree.map(lambda t: t.detach().requires_grad_(), model.params)
    saved = saved_bytes(lambda x: model.apply(params, model.buffers, x)[0], x)
    weights = sum(t.nbytes for t in tree.leaves((model.params, model.buffers)))
    images = loader.batch_size * loader.augment.splits / experiment.execution.accumulate
    # An objective may hold two passes, and a state has up to five copies of the weights, twice.
    each = 3 * saved * images + 12 * weights + 4 * plan.remembered
    return max(int(_MEMORY_SHARE * room_on(world.device, world.size) / each), 1)


def _train(
    experiments: Mapping[str, Experiment],
    out: str,
    world: World,
    request: Request,
    console: Console,
) -> dict[str, Run]:
    """Train members that can share a graph, in as few stacks as their saved states allow."""
    runs, queue, known = {}, [list(experiments)], Contents()
    console.say(f"Training {'together: ' * (len(experiments) > 1)}{', '.join(experiments)}")
    while queue:
        members = {
            name: Member(
                Plan(experiments[name], world),
                joined(out, name),
                partial(console.say, prefix=f"{name}: "),
                known,
            )
            for name in queue.pop(0)
        }
        with opened(list(members.values()), "if-exists"):
            reach = _CRASH_EPOCHS * max(m.plan.steps_per_epoch for m in members.values())
            reach += min(member.history.step for member in members.values())
            near = [name for name, member in members.items() if member.history.step <= reach]
            queue += [rest] if (rest := [name for name in members if name not in near]) else []
            try:
                Loop([members[name] for name in near], request, console).train()
            except Unstackable as error:
                console.say(f"These members train in turn, as they cannot be stacked. {error}")
                queue = [[name] for name in near] + queue
            except Diverged as error:
                failed = [name for name in near if members[name].out in error.folders]
                queue += [rest] if (rest := [name for name in near if name not in failed]) else []
                if len(failed) > 1:  # A kernel may have spread one member's NaN to its neighbours.
                    queue += [[name] for name in failed]
                    continue
                members[failed[0]].say(str(error), warning=True)
                runs[failed[0]] = members[failed[0]].result(in_sweep=True, failure=str(error))
            else:
                runs.update({name: members[name].result(in_sweep=True) for name in near})
    return runs
