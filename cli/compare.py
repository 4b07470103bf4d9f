"""`fnrobust compare`."""

from pathlib import Path
from typing import Annotated

import typer

import fnrobust

from . import _options as option
from ._console import show, stopping_quietly


def compare(
    context: typer.Context,
    items: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN | CHECKPOINT | SWEEP | REPORT.json ...",
            help="Reports are read. The others are evaluated first.",
        ),
    ],
    data: option.Data = None,
    read: option.Read = None,
    split: option.Split = None,
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="As for evaluate. [standard]")
    ] = None,
    norm: option.Norm = None,
    eps: option.Eps = None,
    threats: option.Threats = None,
    radii: option.Radii = None,
    minimum: option.Minimum = False,
    budget: option.Budget = 1.0,
    transfer_from: option.TransferFrom = None,
    surrogate: option.Surrogate = None,
    queries: option.Queries = None,
    corruptions: option.Corruptions = None,
    goal: option.Goal = None,
    target_class: option.TargetClass = None,
    bits: option.Bits = None,
    measure: option.Measure = None,
    limit: option.Limit = None,
    names: Annotated[
        str | None,
        typer.Option(
            metavar="A,A,B,…", help="A name for each row. Those that share one are averaged."
        ),
    ] = None,
    math: Annotated[
        bool, typer.Option("--math", help="Set $…$ in names as TeX, in the table and the figure.")
    ] = False,
    device: option.Device = None,
    json_file: option.Json = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the table as .csv, .md or .tex.")
    ] = None,
    figure: option.Figure = None,
    trust_code: option.TrustCode = False,
    quiet: option.Quiet = False,
) -> None:
    """Set models side by side, and test whether they differ on the same examples.

    The table has a row for each setting and a column for each threat model. The runs of a sweep
    are averaged over their seeds.
    """
    with stopping_quietly("Repeat the command to go on."):
        show(fnrobust.compare(items, **option.keywords(context)))
