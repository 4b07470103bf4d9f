"""`fnrobust info`."""

from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


def info(
    context: typer.Context,
    target: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL | RUN_DIR | CHECKPOINT | SOURCE]", help="What to describe."),
    ] = None,
    model: option.Model = None,
    data: option.Data = None,
    read: option.Read = None,
    size: option.Size = None,
    channels: option.Channels = None,
    options: option.ModelOptions = None,
    depth: Annotated[int, typer.Option(min=0, help="The levels of modules to list.")] = 2,
    trust_code: option.TrustCode = False,
) -> None:
    """Describe a model, a checkpoint or a data source."""
    with stopping_quietly():
        show(fnrobust.info(target, **option.keywords(context)))
