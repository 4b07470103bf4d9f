"""The `fnrobust` command. Commands import torch only once they run, so that help is quick."""

import sys
from typing import Annotated

import typer

import fnrobust

from . import compare, doctor, evaluate, export, info, pack, recipes, sweep, train
from ._choices import OBJECTIVES, OPTIMIZERS
from ._console import fail, warnings_shown

_PARTS = (
    f"--set objective.name takes {', '.join(OBJECTIVES)} or FILE.py:FACTORY, and optimizer.name "
    f"takes {', '.join(OPTIMIZERS)} or FILE.py:FACTORY."
)

app = typer.Typer(
    help="Train adversarially robust image classifiers, and measure their robustness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    train.train,
    evaluate.evaluate,
    sweep.sweep,
    compare.compare,
    pack.pack,
    export.export,
    info.info,
    recipes.recipes,
    doctor.doctor,
):
    app.command(epilog=_PARTS if command in (train.train, sweep.sweep) else None)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"fnrobust {fnrobust.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(args: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2, and a failed run with 1."""
    try:
        with warnings_shown():
            app(args, prog_name="fnrobust")
    except fnrobust.InputError as error:
        fail(str(error), status=2)
    except (fnrobust.RunError, OSError) as error:
        fail(str(error), status=1)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        fail(f"Out of memory. Try a smaller --batch-size. ({error})", status=1)


def _is_out_of_memory(error: Exception) -> bool:
    kinds = (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError))
    # Torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, kinds) or "can't allocate memory" in str(error)
