"""`fnrobust train`."""

import shlex
from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


def train(
    context: typer.Context,
    recipe: option.Recipe = None,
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
    reset_optimizer: Annotated[
        bool,
        typer.Option("--reset-optimizer", help="Resume without the optimiser's saved state."),
    ] = False,
    compile: option.Compile = None,
    devices: option.Devices = None,
    settings: option.Set = None,
    quiet: option.Quiet = False,
    trust_code: option.TrustCode = False,
) -> None:
    """Train a robust classifier.

    With no arguments, this trains a small CNN on a sample of Fashion-MNIST. A file overrides a
    recipe, and flags override both.
    """
    with stopping_quietly():
        run = fnrobust.train(recipe, **option.keywords(context))
    if not quiet:
        command = "certify" if "val_proved_accuracy" in run.history[-1] else "evaluate"
        show(f"Next: fnrobust {command} {shlex.quote(run.out)}")
