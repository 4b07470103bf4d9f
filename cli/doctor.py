"""`fnrobust doctor`."""

import typer

import fnrobust

from . import _options as option
from ._console import out, stopping_quietly


def doctor(json: option.Json = None, device: option.Device = None) -> None:
    """Check that this machine trains and attacks correctly, and measure its speed-ups."""
    with stopping_quietly():
        diagnosis = fnrobust.doctor(device=device, json=json, progress=out.print)
    if not diagnosis.ok:
        raise typer.Exit(1)
