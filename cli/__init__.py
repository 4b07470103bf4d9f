"""The `fnrobust` command. Commands import torch only once they run, so that help is quick."""

from typing import Annotated

import typer

import fnrobust

from . import certify, compare, doctor, evaluate, export, info, pack, recipes, sweep, train
from ._choices import OBJECTIVES, OPTIMIZERS
from ._console import fail, show, warnings_shown
from ._options import FACTORY

_PARTS = (
    f"--set objective.name takes {', '.join(OBJECTIVES)} or {FACTORY}, and optimizer.name takes "
    f"{', '.join(OPTIMIZERS)} or {FACTORY}."
)

app = typer.Typer(
    help="Train adversarially robust image classifiers, and measure their robustness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(epilog=_PARTS)(train.train)
app.command()(evaluate.evaluate)
app.command()(certify.certify)
app.command(epilog=_PARTS)(sweep.sweep)
app.command()(compare.compare)
app.command()(pack.pack)
app.command()(export.export)
app.command()(info.info)
app.command()(recipes.recipes)
app.command()(doctor.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"fnrobust {fnrobust.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(args: list[str] | None = None) -> None:
    """Run a command. A failed run exits with status 1, a mistake with 2, a failed gate with 3."""
    try:
        with warnings_shown():
            app(args, prog_name="fnrobust")
    except fnrobust.InputError as error:
        fail(str(error), status=2)
    except fnrobust.GateError as error:
        show(error.report)
        fail(str(error), status=3)
    except (fnrobust.RunError, OSError) as error:
        fail(str(error), status=1)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        fail(f"Out of memory. Try a smaller --batch-size. ({error})", status=1)


def _is_out_of_memory(error: Exception) -> bool:
    import torch

    # Torch's CPU allocator raises a plain RuntimeError.
    on_cpu = "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError))
