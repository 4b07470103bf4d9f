"""`fnrobust recipes`."""

from typing import Annotated

import typer

from ._console import out


def recipes(
    name: Annotated[
        str | None, typer.Argument(help="The recipe to print, as a file to edit.")
    ] = None,
) -> None:
    """List the recipes, or print one."""
    from fnrobust import config

    if name is not None:
        typer.echo(config.recipe(name), nl=False)
        return
    known = config.recipes()
    width = max(map(len, known))
    for each, text in known.items():
        out.print(f"{each:{width}}  {text.splitlines()[0].removeprefix('# ')}")
