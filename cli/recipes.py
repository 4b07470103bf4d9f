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
    from fnrobust.report import Table

    if name is not None:
        typer.echo(config.recipe(name), nl=False)
        return
    rows = []
    for each, text in config.recipes().items():
        rows.append([each, text.splitlines()[0].removeprefix("# ")])
    out.print(str(Table([], rows)))
