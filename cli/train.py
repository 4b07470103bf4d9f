"""`fnrobust train`."""

import os
import shlex
from typing import Annotated, Any

import typer

from . import _options as option
from ._console import out as console
from ._console import stopping_quietly

Quiet = Annotated[bool, typer.Option("--quiet", help="Print nothing but warnings and errors.")]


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
    quiet: Quiet = False,
    trust_code: option.TrustCode = False,
) -> None:
    """Train a robust classifier.

    With no arguments, this trains a small CNN on a sample of Fashion-MNIST. A file overrides a
    recipe, and flags override both.
    """
    from fnrobust import config

    with stopping_quietly():
        run = config.train(**keywords_of(context))
    if not quiet and is_first_process():
        console.print(f"Next: fnrobust evaluate {shlex.quote(run.out)}")


def keywords_of(context: typer.Context) -> dict[str, Any]:
    """A command's flags, as the keywords of the function of the same name."""
    return {"set" if name == "settings" else name: v for name, v in context.params.items()}


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
