"""`fnrobust export`."""

from pathlib import Path
from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


def export(
    context: typer.Context,
    target: option.Target = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default export/ in the run's folder.")
    ] = None,
    model: option.Model = None,
    checkpoint: option.Which = None,
    ema: option.Ema = None,
    weights: option.Weights = None,
    classes: option.Classes = None,
    normalization: option.Normalization = None,
    options: option.ModelOptions = None,
    size: option.Size = None,
    channels: option.Channels = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write model.onnx.")] = False,
    trust_code: option.TrustCode = False,
) -> None:
    """Write a model in forms that load without fnrobust.

    model.pt2 is a torch.export program from [0, 1] images to logits, for any batch size.
    weights.pt is the network's state dictionary. model.json has the rest. LoRA's adapters are
    merged, and an hf: model also gets a folder that transformers loads.
    """
    with stopping_quietly():
        show(fnrobust.export(target, **option.keywords(context)))
