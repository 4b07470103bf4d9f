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
    from fnrobust._errors import choose

    known = config.recipes()
    if name is not None:
        typer.echo(choose("recipe", name, known), nl=False)
        return
    width = max(map(len, known))
    for each, text in known.items():
        out.print(f"{each:{width}}  {text.splitlines()[0].removeprefix('# ')}")
