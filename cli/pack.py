"""`fnrobust pack`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fnrobust import InputError
from fnrobust._files import check_writable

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
) -> None:
    """Write a data source as ffcv's .beton files. By default this is lossless."""
    from rich.progress import Progress

    from fnrobust._errors import choose
    from fnrobust.data import match_classes
    from fnrobust.data._beton import write_beton
    from fnrobust.data._layout import find_splits

    found = find_splits(source)
    chosen = found if split is None else {split.lower(): choose("split", split, found)}
    one_file = destination.suffix.lower() == ".beton"
    if one_file and len(chosen) > 1:
        raise InputError(f"{source} has the splits {', '.join(found)}. Give a folder, or --split.")
    paths = {name: destination if one_file else destination / f"{name}.beton" for name in chosen}
    for path in paths.values():
        if path.exists():
            raise InputError(f"{path} already exists. Delete it, or choose another name.")
        check_writable(path)
    sources = {name: opener() for name, opener in chosen.items()}
    if "train" in sources:
        sources = {k: match_classes(s, sources["train"].classes) for k, s in sources.items()}
    for name, data in sources.items():
        with stopping_quietly(), Progress(console=err, transient=True) as bar:
            advance = partial(bar.advance, bar.add_task(name, total=len(data)))
            write_beton(
                data, paths[name], max_side=max_side, jpeg_quality=jpeg_quality, progress=advance
            )
        out.print(f"Wrote {len(data):,} images to {paths[name]}.")
