"""`fnrobust.sweep`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import Any

from torch import nn

from ... import parallel, runs
from ...plugins import remember
from ...runs.launch import must_spread, spread
from ...runs.signals import Resumable
from ...runs.storage.remote import joined
from ...runs.sweeps.grid import folder_name, points_of
from ...runs.sweeps.sweep import run_sweep
from ..building.experiment import settle
from ..loading.merge import check_trust, merge, silent
from ..loading.stored import as_at_start, stored_layers
from ..sections.schema import Config, own_parts
from ._folder import folder_for
from ._plan import Grid, Plan, make_plan, plan_stored
from ._request import Flags, Overrides, Request, make_request
from ._resuming import checked_against, how_to_resume

log = logging.getLogger("fnrobust")

_MEETING_SECONDS = 30 * 86400
"""Processes meet only at the start and the end, so they may wait as long as a run takes."""


def sweep(
    recipe: str | PathLike[str] | None = None,
    *,
    grid: Grid | None = None,
    data: Any = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    model: str | nn.Module | None = None,
    pretrained: bool = False,
    weights: str | PathLike[str] | None = None,
    attack: str | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    threats: str | Sequence[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    resume_if_exists: bool = False,
    compile: bool | None = None,
    devices: int | None = None,
    max_stack: int | None = None,
    set: Overrides = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> runs.Sweep:
    """Train a grid of runs, many at once on each device, as `fnrobust sweep` does.

    The keywords that are not described here are those of `train`. If `model` is a module, every
    member starts from its weights, whatever the seed.

    Args:
        grid: The values of each axis, as in `{"seed": [0, 1], "optimizer.lr": [0.01, 0.1]}` or
            `["seed=0,1"]`. An axis is a keyword of `train` or an option. A sweep that resumes
            needs none, since it has stored its own.
        max_stack: The most members to train at once on a device. By default 16.

    Returns:
        Every member's run by the name of its folder, with the table of means over seeds.
    """
    flags = Flags(
        data=data,
        read=read,
        model=model,
        pretrained=pretrained,
        weights=weights,
        attack=attack,
        norm=norm,
        eps=eps,
        threats=threats,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        compile=compile,
        set=set,
    )
    request = make_request(
        recipe,
        flags,
        out=out,
        resume=resume,
        resume_if_exists=resume_if_exists,
        quiet=quiet,
        trust_code=trust_code,
    )
    plan = make_plan(request, grid, max_stack)
    points = points_of(plan.grid)
    configs = {name: merge(plan.layers_at(point), silent) for name, point in points.items()}
    for config in configs.values():
        check_trust(config, trust_code)
    device = next(iter(configs.values())).execution.device
    if must_spread(devices):
        arguments = {"request": request, "plan": plan, "device": device}
        done = spread(_sweep_in_a_worker, arguments, devices, device)
    else:
        done = _sweep(request, plan, device)
    for name, config in configs.items():
        splits = None if request.shared.images is None else request.shared.splits(config)
        done[name] = replace(done[name], architecture=request.shared.module, data=splits)
    return done


def _sweep_in_a_worker(request: Request, plan: Plan, device: str | None) -> runs.Sweep:
    """The runs, less what is too large to send back."""
    done = _sweep(request, plan, device)
    done.update({name: replace(run, architecture=None, data=None) for name, run in done.items()})
    return done


def _sweep(request: Request, plan: Plan, device: str | None) -> runs.Sweep:
    with (
        parallel.join(device, timeout=_MEETING_SECONDS) as world,
        folder_for(request.out, "sweep", world) as out,
    ):
        members = _Members(request, plan, out, world)
        try:
            return run_sweep(
                members.build,
                plan.grid,
                out,
                resume=request.resume,
                max_stack=plan.max_stack,
                world=world,
                progress=not request.quiet,
                during=members.training,
            )
        except Resumable as stop:
            stop.advice = how_to_resume("sweep", members.configs, out, world)
            raise


class _Members:
    """Builds the experiment at each point of the grid, and keeps the settled configurations."""

    def __init__(self, request: Request, plan: Plan, out: str, world: parallel.World) -> None:
        self.request, self.plan, self.out = request, plan, out
        self.world = parallel.World(device=world.device)  # A member has one process to itself.
        self.configs: list[Config] = []
        self.stored = {
            name: stored_layers(joined(out, name)) if request.resume else []
            for name in points_of(plan.grid)
        }
        warn_once = cache(lambda text: log.warning("%s", text))
        self.warn = warn_once if world.rank == 0 else silent

    def build(self, point: Mapping[str, str]) -> runs.Experiment:
        name = folder_name(point)
        folder, stored = joined(self.out, name), self.stored[name]
        layers = self.plan.layers_at(point)
        # A member that has not begun takes the defaults of its time from one that has.
        begun = stored or max(self.stored.values(), key=len)
        config = merge(as_at_start(layers, begun, is_sibling=not stored), self.warn)
        resumed = folder if stored else None
        config, experiment = settle(config, self.world, self.request.shared, resumed=resumed)
        self.configs.append(config)
        flags = [key for each in layers if each not in self.request.layers for key in each.values]
        return checked_against(experiment, stored, folder, flags=flags)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Once all are built, store what it takes to resume the sweep."""
        for config in self.configs:
            for part in own_parts(config).values():
                remember(part.name, part.options)
        with plan_stored(self.plan, self.out):
            yield
