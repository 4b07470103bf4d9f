"""`fnrobust train`."""

import shlex
from pathlib import Path

import typer

from . import _options as option
from ._console import out as console
from ._console import stopping_quietly
from ._launch import Devices, spread


def train(
    context: typer.Context,
    recipe: option.Recipe = None,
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
    settings: option.Set = None,
) -> None:
    """Train a robust classifier.

    With no arguments, this trains a small CNN on a sample of Fashion-MNIST. A file overrides a
    recipe, and flags override both.
    """
    mode = option.resume_mode(out, resume, resume_if_exists)

    from fnrobust import InputError, parallel, runs
    from fnrobust.config._build import settle
    from fnrobust.config._load import Layer, layers_of, merge
    from fnrobust.config._resume import check_unchanged, saved_layers

    flags, given = Layer(option.overrides(context.params)), layers_of(recipe)
    saved = saved_layers(out) if mode and out else []
    config = merge([*(given or saved), flags])
    spread(context, devices, config.execution.device)
    joining = parallel.join(config.execution.device, timeout=config.execution.timeout)
    with stopping_quietly(), joining as world:
        # Other machines need not see the folder.
        saved = world.first(saved)
        if resume and not saved:
            raise InputError(f"There is nothing to resume in {out}.")
        with world.together():
            config, experiment = settle(merge([*(given or saved), flags]), world, fresh=not saved)
            if saved and out:
                check_unchanged(saved, config, flags.values, out)
            if out is None and world.rank == 0:
                out = option.new_folder(Path(recipe or config.model.name.partition(":")[0]).stem)
        run = runs.fit(experiment, world.first(out or ""), resume=mode, world=world)
    if world.rank == 0:
        console.print(f"Next: fnrobust evaluate {shlex.quote(run.out)}")
