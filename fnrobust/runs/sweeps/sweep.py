"""`runs.sweep`: many runs at once, stacked with vmap on each device and spread over devices."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

from ...errors import InputError, check_range
from ...parallel import World, pick_device
from .._result import Run, Sweep
from .._setup import Setup
from ..experiment import Experiment, as_resumed
from ..loop.active_run import ActiveRun, Resume
from ..loop.checked_step import Unstackable
from ..loop.console import Console
from ..loop.loop import Diverged, Loop, opened
from ..resuming.identity import IdentityCache
from ..signals import Interrupted, StopRequest, stop_requests
from ..storage.folder import holds_run
from ..storage.remote import joined, read_file
from ..storage.writer import Save
from .grid import points_of
from .stacks import stacks_of
from .summary import summarise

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
    save: Save | None = None,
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
        save: As for `fit`, with each member's folder.

    Returns:
        Every member's run, by the name of its folder.
    """
    return run_sweep(
        make,
        grid,
        str(out),
        resume=resume,
        max_stack=max_stack,
        world=world or World(device=pick_device(None)),
        progress=progress,
        save=save,
    )


def run_sweep(
    make: Callable[[dict[str, Any]], Experiment],
    grid: Mapping[str, Sequence[Any]],
    out: str,
    *,
    resume: Resume,
    max_stack: int,
    world: World,
    progress: bool,
    save: Save | None = None,
    during: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Sweep:
    """`sweep`, with a context that rank 0 enters once the members and the folder are checked."""
    check_range("max_stack", max_stack, at_least=1)
    points, console = points_of(grid), Console(progress)
    stacks = []
    with world.together():
        experiments = {
            name: as_resumed(make(point), joined(out, name), resume)
            for name, point in points.items()
        }
        if world.rank == 0:
            _check_folders(out, list(points), resume)
            stacks = stacks_of(experiments, max_stack, world)
    own_stacks = world.first(stacks)[world.rank :: world.size]

    own_runs: dict[str, Run] = {}
    interruption = None
    with ExitStack() as contexts:
        with stop_requests() as request, world.together():
            if world.rank == 0:
                contexts.enter_context(during())
            alone = World(device=world.device)
            trainer = _StackTrainer(experiments, out, alone, request, console, save)
            try:
                for names in own_stacks:
                    own_runs |= trainer.train(names)
            except Interrupted as error:
                interruption = error
        for each in world.gather(interruption):  # A process that was done already stops too.
            if each is not None:
                raise each

    gathered = {name: run for part in world.gather(own_runs) for name, run in part.items()}
    runs = {
        name: replace(gathered[name], architecture=None if each.spec else each.module)
        for name, each in experiments.items()
    }
    table, plot = "", b""
    with world.together():
        if world.rank == 0:
            table = summarise(points, runs, out)
            plot = read_file(joined(out, "summary.svg")) or b""
            console.say(table)
    return Sweep(runs, out, world.first(table), world.first(plot))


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


@dataclass
class _StackTrainer:
    """Trains stacks in this process alone."""

    experiments: Mapping[str, Experiment]
    out: str
    world: World
    request: StopRequest
    console: Console
    save: Save | None

    def train(self, names: list[str]) -> dict[str, Run]:
        """Train a stack. It is split up if its saved states are far apart, or if it fails."""
        together = "together: " if len(names) > 1 else ""
        self.console.say(f"Training {together}{', '.join(names)}")
        shared = IdentityCache()
        results: dict[str, Run] = {}
        queue = [names]
        while queue:
            runs = {name: self._run(name, shared) for name in queue.pop(0)}
            with opened(list(runs.values()), "if-exists"):
                stack = _near_the_slowest(runs)
                later = [[name for name in runs if name not in stack]]
                try:
                    Loop(list(stack.values()), self.request, self.console).train()
                except Unstackable as error:
                    self.console.say(
                        f"These members train in turn, as they cannot be stacked. {error}"
                    )
                    queue = [[name] for name in stack] + queue
                except Diverged as error:
                    failed = [name for name, run in stack.items() if run.out in error.folders]
                    later.append([name for name in stack if name not in failed])
                    if len(failed) > 1:  # A kernel may have spread one's NaN to its neighbours.
                        later += [[name] for name in failed]
                    else:
                        stack[failed[0]].say(str(error), warning=True)
                        results[failed[0]] = _light_result(stack[failed[0]], failure=str(error))
                else:
                    results |= {name: _light_result(run) for name, run in stack.items()}
            queue += [group for group in later if group]
        return results

    def _run(self, name: str, shared: IdentityCache) -> ActiveRun:
        setup = Setup(self.experiments[name], self.world)
        say = partial(self.console.say, prefix=f"{name}: ")
        return ActiveRun(setup, joined(self.out, name), say, shared, self.save)


def _near_the_slowest(runs: Mapping[str, ActiveRun]) -> dict[str, ActiveRun]:
    """The runs that may have been in one stack with the one that is furthest behind."""
    slowest = min(run.history.step for run in runs.values())
    epoch = max(run.setup.steps_per_epoch for run in runs.values())
    limit = slowest + _CRASH_EPOCHS * epoch
    return {name: run for name, run in runs.items() if run.history.step <= limit}


def _light_result(run: ActiveRun, failure: str | None = None) -> Run:
    """A result with no tensors, which is cheap to keep and to send to other processes."""
    return replace(run.result(), state=None, architecture=None, failure=failure)
