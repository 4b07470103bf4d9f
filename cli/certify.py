"""`fnrobust certify`."""

from pathlib import Path
from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


def certify(
    context: typer.Context,
    target: option.Target = None,
    model: option.Model = None,
    weights: option.Weights = None,
    data: option.Data = None,
    read: option.Read = None,
    split: option.Split = None,
    norm: Annotated[
        str | None,
        typer.Option(metavar="linf|l2", help="By default the run's. Smoothing takes l2."),
    ] = None,
    eps: Annotated[
        str | None, typer.Option(metavar="RADIUS", help="For pixels in [0, 1], such as 2/255.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="auto|ibp|crown|smoothing",
            help="auto bounds, attacks and branches. ibp and crown give that bound alone. "
            "smoothing works on any model, and is the default for one trained with noise.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For each image. [5 in auto, 60 in crown]"),
    ] = None,
    suite: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The attacks of auto, as for evaluate. [fast]"),
    ] = None,
    sigma: Annotated[
        float | None,
        typer.Option(metavar="X", help="The noise of smoothing. By default the run's, or 0.25."),
    ] = None,
    votes: Annotated[
        int | None, typer.Option(metavar="N", help="The most of smoothing for an image. [100000]")
    ] = None,
    fail_under: Annotated[
        float | None,
        typer.Option(metavar="0.4", help="Exit with status 3 if a smaller share is proved."),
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
    batch_size: option.BatchSize = None,
    seed: option.Seed = 0,
    device: option.Device = None,
    devices: option.Devices = None,
    state: option.State = None,
    json_file: option.Json = None,
    html: option.Html = None,
    adversarial: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Write the attacked images as float32.")
    ] = None,
    trust_code: option.TrustCode = False,
    quiet: option.Quiet = False,
) -> None:
    """Prove robustness: each correct image ends as proved, broken or undecided.

    A run brings its own threat model and test data. After an interruption, repeat the command
    to go on where it stopped.
    """
    with stopping_quietly("Repeat the command to go on."):
        show(fnrobust.certify(target, **option.keywords(context), keep_images=False))
