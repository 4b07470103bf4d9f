"""A sweep's table and plot: means over seeds, with 95% intervals."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import check_format, reading
from ..report.charts import Series, line_chart
from ..report.statistics import mean_interval
from ._result import Run
from .history import PREFIXES
from .storage.remote import is_remote, joined, local_path, reached, read_file

FORMAT_VERSION = 1

_FIGURES = ("accuracy", "robust_accuracy")


def summarise(points: Mapping[str, Mapping[str, Any]], runs: Mapping[str, Run], out: str) -> str:
    """Write `summary.json` and `summary.svg`, and return the table as text."""
    groups: dict[str, list[str]] = {}
    for name, point in points.items():
        axes = [f"{k}={v}" for k, v in point.items() if k.rpartition(".")[2] != "seed"]
        groups.setdefault(", ".join(axes) or "all", []).append(name)
    rows = [_row(label, {name: runs[name] for name in names}) for label, names in groups.items()]
    figure = next((f for f in reversed(_FIGURES) if any(row[f] for row in rows)), "accuracy")
    series = [
        _series(label, [runs[name] for name in names], f"val_{figure}")
        for label, names in groups.items()
    ]
    label = f"Held-out {figure.replace('_', ' ')}"
    files = {
        "summary.json": json.dumps({"format_version": FORMAT_VERSION, "rows": rows}, indent=1),
        "summary.svg": line_chart(series, x_label="Epoch", y_label=label, percent=True),
    }
    with reached(out) as (store, root):
        for name, text in files.items():
            store.pipe_file(joined(root, name), text.encode())
    width = max(len(label) for label in groups)
    lines = [f"{'':{width}}  Runs  {'Clean':14}  Robust"]
    for row in rows:
        clean, robust = (_cell(row[figure]) for figure in _FIGURES)
        failed = f"  {len(row['failed'])} diverged" * bool(row["failed"])
        lines.append(
            f"{row['setting']:{width}}  {len(row['runs']):4}  {clean:14}  {robust}{failed}"
        )
    lines.append("Held-out accuracy of the best checkpoints: mean ± 95% interval.")
    closed = all(run.closing for run in runs.values() if run.failure is None)
    attack = "closing attack" if closed else "validation attack"
    lines.append(f"Each is under its own {attack} and radius; `compare` attacks all alike.")
    return "\n".join(lines)


def read_settings(folder: str) -> dict[str, list[str]] | None:
    """The names of each setting's finished runs, or None if there is no finished sweep there."""
    path = joined(folder if is_remote(folder) else str(local_path(folder)), "summary.json")
    if not (is_remote(path) or Path(path).is_file()) or (content := read_file(path)) is None:
        return None
    with reading(path, "the summary of a sweep"):
        summary = json.loads(content)
        check_format(path, summary["format_version"], FORMAT_VERSION)
        return {row["setting"]: [*map(str, row["runs"])] for row in summary["rows"] if row["runs"]}


def _row(label: str, runs: Mapping[str, Run]) -> dict[str, Any]:
    good = {name: run for name, run in runs.items() if run.failure is None}
    row: dict[str, Any] = {"setting": label, "runs": list(good)}
    row["failed"] = [name for name in runs if name not in good]
    for figure in _FIGURES:
        values = [_best_figure(run, figure) for run in good.values()]
        known = [value for value in values if value is not None]
        mean, half = mean_interval(known) if known else (None, None)
        row[figure] = {"mean": mean, "half_width": half, "values": known} if known else None
    return row


def _best_figure(run: Run, figure: str) -> float | None:
    if run.closing:
        return run.closing[figure]
    return run.best.get(PREFIXES[run.best["best_weights"]] + figure) if run.best else None


def _cell(figure: Mapping[str, Any] | None) -> str:
    if figure is None:
        return "-"
    half = figure["half_width"]
    return f"{figure['mean']:.1%}" + ("" if half is None else f" ± {100 * half:.1f}")


def _series(label: str, runs: Sequence[Run], figure: str) -> Series:
    by_epoch: dict[int, list[float]] = {}
    for row in (row for run in runs if run.failure is None for row in run.history):
        if row.get(figure) is not None:
            by_epoch.setdefault(row["epoch"], []).append(row[figure])
    means = [mean_interval(values) for values in by_epoch.values()]
    low = [max(mean - (half or 0), 0) for mean, half in means]
    high = [min(mean + (half or 0), 1) for mean, half in means]
    return Series(label, list(by_epoch), [mean for mean, _ in means], low, high)
