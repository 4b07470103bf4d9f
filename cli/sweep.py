"""`fnrobust sweep`."""

from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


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
    read: option.Read = None,
    model: option.Model = None,
    pretrained: option.Pretrained = False,
    weights: option.Weights = None,
    attack: option.Attack = None,
    norm: option.Norm = None,
    eps: option.Eps = None,
    threats: option.Threats = None,
    epochs: option.Epochs = None,
    batch_size: option.BatchSize = None,
    seed: option.Seed = None,
    out: option.Out = None,
    resume: option.Resume = False,
    resume_if_exists: option.ResumeIfExists = False,
    compile: option.Compile = None,
    devices: option.Devices = None,
    max_stack: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most models to train at once on a device. [16]"),
    ] = None,
    settings: option.Set = None,
    quiet: option.Quiet = False,
    trust_code: option.TrustCode = False,
) -> None:
    """Train a grid of runs, many at once on each device, and compare their means over seeds."""
    with stopping_quietly():
        done = fnrobust.sweep(recipe, **option.keywords(context))
    if not quiet:
        show(f"The runs, summary.json and the plot summary.svg are in {done.out}.")
    if all(run.failure for run in done.values()):
        raise fnrobust.RunError("Every member diverged.")
