"""`fnrobust pack`."""

from pathlib import Path
from typing import Annotated

import typer

from . import _options as option
from ._console import err, out, stopping_quietly


def pack(
    source: Annotated[str, typer.Argument(help="A name, a folder or a file.")],
    destination: Annotated[
        Path,
        typer.Argument(metavar="FILE.beton | DIR", help="A folder gets a file for each split."),
    ],
    split: Annotated[
        str | None, typer.Option(metavar="train|val|test", help="Pack only this split.")
    ] = None,
    max_side: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Shrink images to this longer side.")
    ] = None,
    jpeg_quality: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=100, help="Store JPEGs, not raw pixels.")
    ] = None,
    read: option.Read = None,
) -> None:
    """Write a data source as ffcv's .beton files. By default this is lossless."""
    from rich.progress import Progress

    from fnrobust import data

    with stopping_quietly(), Progress(console=err, transient=True) as bar:
        task, counts = bar.add_task("Packing"), {}

        def advance(name: str, done: int, total: int) -> None:
            counts[name] = total
            bar.update(task, description=name, completed=done, total=total)

        written = data.pack(
            source,
            destination,
            split=split,
            max_side=max_side,
            jpeg_quality=jpeg_quality,
            read=read,
            progress=advance,
        )
    for name, path in written.items():
        noun = "image" if counts[name] == 1 else "images"
        out.print(f"Wrote {counts[name]:,} {noun} to {path}.")
