"""`fnrobust evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


def evaluate(
    context: typer.Context,
    target: option.Target = None,
    model: option.Model = None,
    weights: option.Weights = None,
    data: option.Data = None,
    read: option.Read = None,
    split: option.Split = None,
    suite: option.Suite = "standard",
    norm: option.Norm = None,
    eps: option.Eps = None,
    threats: option.Threats = None,
    radii: option.Radii = None,
    minimum: option.Minimum = False,
    budget: option.Budget = 1.0,
    transfer_from: option.TransferFrom = None,
    surrogate: option.Surrogate = None,
    queries: option.Queries = None,
    corruptions: option.Corruptions = None,
    goal: option.Goal = None,
    target_class: option.TargetClass = None,
    bits: option.Bits = None,
    measure: option.Measure = None,
    checklist: Annotated[
        bool, typer.Option("--checklist", help="Also run a reviewer's checks for masked gradients.")
    ] = False,
    fail_under: Annotated[
        float | None,
        typer.Option(
            metavar="0.4", help="Exit with status 3 if the accuracy is lower, or cannot be trusted."
        ),
    ] = None,
    limit: option.Limit = None,
    files: option.Files = None,
    checkpoint: option.Which = None,
    ema: option.Ema = None,
    classes: option.Classes = None,
    normalization: option.Normalization = None,
    options: option.ModelOptions = None,
    size: option.Size = None,
    crop_fraction: option.CropFraction = None,
    preprocess: option.Preprocess = True,
    flip: Annotated[bool, typer.Option("--flip", help="Average over mirror images.")] = False,
    individual: Annotated[
        bool, typer.Option("--individual", help="Run each attack on all correct examples.")
    ] = False,
    precision: Annotated[
        str,
        typer.Option(metavar="float32|bfloat16|int8", help="Of the search. Verdicts are float32."),
    ] = "float32",
    compile: option.Compile = None,
    batch_size: option.BatchSize = None,
    seed: option.Seed = 0,
    device: option.Device = None,
    devices: option.Devices = None,
    state: option.State = None,
    json_file: option.Json = None,
    html: option.Html = None,
    figure: option.Figure = None,
    adversarial: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.npz|FOLDER",
            help="Write the attacked images as float32, or with --bits 8 as PNG files.",
        ),
    ] = None,
    trust_code: option.TrustCode = False,
    quiet: option.Quiet = False,
) -> None:
    """Measure clean and robust accuracy, by default with AutoAttack.

    A run brings its own threat model and test data. After an interruption, repeat the command
    to go on where it stopped.
    """
    with stopping_quietly("Repeat the command to go on."):
        show(fnrobust.evaluate(target, **option.keywords(context), keep_images=False))
