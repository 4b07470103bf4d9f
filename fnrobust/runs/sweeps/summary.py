"""The summary of a sweep: each setting's means over its seeds, as a table, JSON and a plot."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from ...errors import check_format, reading
from ...files import json_text
from ...report.charts import Panel, Series, as_element
from ...report.record import Record
from ...report.statistics import mean_interval
from ...report.table import Cell, Table
from .._result import Run
from ..history import PREFIXES
from ..storage.remote import is_remote, joined, local_path, reached, read_file

FORMAT_VERSION = 1


class Mean(Record):
    """A mean over seeds, with half the width of its 95% interval. One seed has no interval."""

    mean: float
    half_width: float | None
    per_run: list[float] = Field(validation_alias="values", serialization_alias="values")


class Setting(Record):
    """The runs that differ only in their seed, with the figures of their best checkpoints.

    Attributes:
        runs: The folders of those that finished.
        failed: The folders of those that diverged.
    """

    setting: str
    runs: list[str]
    failed: list[str]
    accuracy: Mean | None
    robust_accuracy: Mean | None
    proved_accuracy: Mean | None = None


def summarise(points: Mapping[str, Mapping[str, Any]], runs: Mapping[str, Run], out: str) -> str:
    """Write `summary.json` and `summary.svg`, and return the table as text.

    Args:
        points: The values of the grid for each run, by the name of its folder.
    """
    runs_by_setting: dict[str, dict[str, Run]] = {}
    for name, point in points.items():
        runs_by_setting.setdefault(_setting_name(point), {})[name] = runs[name]
    settings = [_setting(name, its_runs) for name, its_runs in runs_by_setting.items()]

    stored = {"format_version": FORMAT_VERSION, "rows": [each.to_dict() for each in settings]}
    plot = as_element(_plot(settings, runs))
    with reached(out) as (store, root):
        store.pipe_file(joined(root, "summary.json"), json_text(stored).encode())
        store.pipe_file(joined(root, "summary.svg"), plot.encode())
    return str(_table(settings, runs))


def read_settings(folder: str) -> dict[str, list[str]] | None:
    """The names of each setting's finished runs, or None if there is no finished sweep there."""
    if is_remote(folder):
        path = joined(folder, "summary.json")
    else:
        path = joined(str(local_path(folder)), "summary.json")
        if not Path(path).is_file():
            return None
    content = read_file(path)
    if content is None:
        return None
    with reading(path, "the summary of a sweep"):
        stored = json.loads(content)
        check_format(path, stored["format_version"], FORMAT_VERSION)
        settings = [Setting.model_validate(row) for row in stored["rows"]]
    return {setting.setting: setting.runs for setting in settings if setting.runs}


def _setting_name(point: Mapping[str, Any]) -> str:
    """Such as "attack=pgd, optimizer.lr=0.1". The seed is left out."""
    values = [f"{key}={value}" for key, value in point.items() if key.split(".")[-1] != "seed"]
    return ", ".join(values) or "all"


def _setting(name: str, runs: Mapping[str, Run]) -> Setting:
    finished = {folder: run for folder, run in runs.items() if run.failure is None}
    return Setting(
        setting=name,
        runs=list(finished),
        failed=[folder for folder in runs if folder not in finished],
        accuracy=_mean_of_best(finished.values(), "accuracy"),
        robust_accuracy=_mean_of_best(finished.values(), "robust_accuracy"),
        proved_accuracy=_mean_of_best(finished.values(), "proved_accuracy"),
    )


def _mean_of_best(runs: Iterable[Run], figure: str) -> Mean | None:
    values = [_best_figure(run, figure) for run in runs]
    measured = [value for value in values if value is not None]
    if not measured:
        return None
    mean, half_width = mean_interval(measured)
    return Mean(mean=mean, half_width=half_width, per_run=measured)


def _best_figure(run: Run, figure: str) -> float | None:
    """That of the closing attack, or else of the best epoch's validation."""
    if run.closing and figure in run.closing:
        return run.closing[figure]
    if run.best:
        return run.best.get(PREFIXES[run.best["best_weights"]] + figure)
    return None


def _table(settings: Sequence[Setting], runs: Mapping[str, Run]) -> Table:
    columns = {"Clean": "accuracy", "Robust": "robust_accuracy"}
    if any(each.proved_accuracy is not None for each in settings):
        columns["Proved"] = "proved_accuracy"
    rows: list[list[Cell]] = []
    for each in settings:
        count = str(len(each.runs))
        if each.failed:
            count += f" ({len(each.failed)} diverged)"
        rows.append([each.setting, count, *(_cell(getattr(each, f)) for f in columns.values())])
    all_closed = all(runs[name].closing for each in settings for name in each.runs)
    attack = "closing attack" if all_closed else "validation attack"
    notes = [
        "Held-out accuracy of the best checkpoints: mean ± 95% interval.",
        f"Each is under its own {attack} and radius; `compare` attacks all alike.",
    ]
    if any("val_sigma" in row for run in runs.values() for row in run.history):
        notes.append(
            "Under smoothing they are the smoothed classifier's, and estimates "
            "unless the run closed with proofs."
        )
    return Table(["Setting", "Runs", *columns], rows, notes)


def _cell(figure: Mean | None) -> Cell:
    if figure is None:
        return None
    if figure.half_width is None:
        return f"{figure.mean:.1%}"
    return f"{figure.mean:.1%} ± {100 * figure.half_width:.1f}"


def _plot(settings: Sequence[Setting], runs: Mapping[str, Run]) -> Panel:
    """The robust accuracy by epoch, or the clean one if no run was attacked."""
    if any(each.robust_accuracy is not None for each in settings):
        figure, label = "val_robust_accuracy", "Held-out robust accuracy"
    else:
        figure, label = "val_accuracy", "Held-out accuracy"
    lines = [_line(each.setting, [runs[name] for name in each.runs], figure) for each in settings]
    return Panel(lines, "Epoch", label, percent=True)


def _line(name: str, runs: Sequence[Run], figure: str) -> Series:
    """The mean over the runs at each epoch, with a band for its 95% interval."""
    by_epoch: dict[int, list[float]] = {}
    for run in runs:
        for row in run.history:
            if row.get(figure) is not None:
                by_epoch.setdefault(row["epoch"], []).append(row[figure])
    means = [mean_interval(values) for values in by_epoch.values()]
    return Series(
        name,
        x=list(by_epoch),
        y=[mean for mean, _ in means],
        low=[max(mean - (half_width or 0), 0) for mean, half_width in means],
        high=[min(mean + (half_width or 0), 1) for mean, half_width in means],
    )
