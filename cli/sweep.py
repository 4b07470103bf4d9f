"""`fnrobust sweep`."""

from typing import Annotated, Any

import typer

from fnrobust import InputError, RunError

from . import _options as option
from ._console import out as console
from ._console import stopping_quietly
from ._launch import Devices, spread


def sweep(
    context: typer.Context,
    recipe: option.Recipe = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B,…",
            help="An axis, such as seed=0,1,2 or optimizer.lr=0.01,0.1. Repeat it for more axes.",
        ),
    ] = None,
    data: option.Data = None,
    model: option.Model = None,
    pretrained: option.Pretrained = False,
    weights: option.Weights = None,
    attack: option.Attack = None,
    norm: option.Norm = None,
    eps: option.Eps = None,
    epochs: option.Epochs = None,
    batch_size: option.BatchSize = None,
    seed: option.Seed = None,
    out: option.Out = None,
    resume: option.Resume = False,
    resume_if_exists: option.ResumeIfExists = False,
    compile: option.Compile = None,
    devices: Devices = None,
    max_stack: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most models to train at once on a device.")
    ] = 16,
    settings: option.Set = None,
) -> None:
    """Train a grid of runs, many at once on each device, and compare their means over seeds."""
    mode = option.resume_mode(out, resume, resume_if_exists)
    if not grid:
        raise InputError("Give at least one axis, such as --grid seed=0,1,2.")

    from fnrobust import parallel, runs
    from fnrobust.config._build import Shared, settle
    from fnrobust.config._load import Layer, assignment, layers_of, merge, parsed
    from fnrobust.config._resume import check_unchanged, saved_layers
    from fnrobust.runs._remote import joined
    from fnrobust.runs._sweep import folder_name

    flags, axes, shared = option.overrides(context.params), _axes(grid), Shared()
    layers = [*layers_of(recipe), Layer(flags)]

    def values_at(point: dict[str, Any]) -> dict[str, Any]:
        settings = (f"{option.KEYS.get(key, key)}={value}" for key, value in point.items())
        return parsed(dict(map(assignment, settings)))

    def configured(point: dict[str, Any]) -> Any:
        values = values_at(point)
        if twice := values.keys() & flags.keys():
            raise InputError(f"{min(twice)} is given twice: as an axis, and by a flag.")
        return merge([*layers, Layer(values)])

    def make(point: dict[str, Any]) -> runs.Experiment:
        config, experiment = settle(configured(point), parallel.World(device=world.device), shared)
        if mode and out and (saved := saved_layers(folder := joined(out, folder_name(point)))):
            check_unchanged(saved, config, {**flags, **values_at(point)}, folder)
        return experiment

    execution = configured({key: values[0] for key, values in axes.items()}).execution
    spread(context, devices, execution.device)
    # Processes meet only at the start and the end, so they may wait as long as a run takes.
    with stopping_quietly(), parallel.join(execution.device, timeout=30 * 86400) as world:
        with world.together():
            folder = out or (option.new_folder("sweep") if world.rank == 0 else "")
        folder = world.first(folder)
        done = runs.sweep(make, axes, folder, resume=mode, max_stack=max_stack, world=world)
    if world.rank == 0:
        console.print(f"The runs, summary.json and the plot summary.svg are in {folder}.")
        if all(run.failure for run in done.values()):
            raise RunError("Every member diverged.")


def _axes(grid: list[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in grid:
        key, _, values = (part.strip() for part in text.partition("="))
        key = key.lower().replace("-", "_")
        if not values or option.KEYS.get(key, key) in {option.KEYS.get(k, k) for k in axes}:
            raise InputError(f"Write each axis once, as KEY=A,B,…, not {text!r}.")
        axes[key] = [value.strip() for value in values.split(",")]
    return axes
