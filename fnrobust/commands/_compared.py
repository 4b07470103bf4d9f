"""Sorting the subjects of `compare` into the named rows of its table."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..errors import InputError
from ..opening import name_of
from ..report.charts import check_formulas
from ..report.notation import FORMULA, Math
from ..report.report import Report
from ..runs import Checkpoint, Run, Sweep
from ..runs.storage.remote import joined
from ..runs.sweeps.summary import read_settings

_COMMA_OUTSIDE_FORMULAS = r",(?=[^$]*(?:\$[^$]*\$[^$]*)*$)"  # An even number of $ follow.


class Entry(NamedTuple):
    """What the caller listed: a subject, a report, a sweep, or a list to be averaged.

    Attributes:
        name: The name of its row, if the caller gave one.
    """

    name: str | None
    item: Any


def entries_of(subjects: Any) -> list[Entry]:
    """The argument `subjects` of `compare`, as a list."""
    if isinstance(subjects, (str, PathLike, Sweep, Report, Checkpoint, nn.Module)):
        return [Entry(None, subjects)]
    if isinstance(subjects, Mapping):
        return [Entry(str(name), item) for name, item in subjects.items()]
    if isinstance(subjects, Iterable):
        return [Entry(None, item) for item in subjects]
    raise InputError("Give at least two runs or reports to compare, in a list.")


def names_of(names: str | Sequence[str], *, math: bool) -> list[str]:
    """The argument `names` as a list. With `math`, a comma in a formula belongs to its name."""
    if isinstance(names, str):
        separator = _COMMA_OUTSIDE_FORMULAS if math else ","
        names = [name.strip() for name in re.split(separator, names)]
    if not all(names):
        raise InputError("--names has an empty name.")
    return [str(name) for name in names]


def subjects_by_row(entries: Sequence[Entry], names: Sequence[str] | None) -> dict[str, list[Any]]:
    """The subjects and reports behind each row. Those that get the same name share one.

    Args:
        names: One for each row, or one for each entry, which a sweep puts before its settings.
    """
    rows = _rows_of(entries)
    if names is None:
        return rows
    if len(names) == len(rows):
        merged: dict[str, list[Any]] = {}
        for name, members in zip(names, rows.values(), strict=True):
            merged.setdefault(name, []).extend(members)
        return merged
    if len(names) == len(entries):
        return _rows_of(_renamed(entries, names))
    raise InputError(
        f"--names must give a name to each subject, or to each of these {len(rows)} rows in turn: "
        f"{'; '.join(rows)}."
    )


def check_math(names: Iterable[str], *, has_table: bool, has_figure: bool) -> None:
    """Refuse `math` where it has nothing to act on, and formulas that could not be set."""
    if not has_table and not has_figure:
        raise InputError("--math acts on --figure, and on a --table in .tex or .md. Give one.")
    with_formulas = [name for name in names if "$" in name]
    if not with_formulas:
        raise InputError(
            "--math sets what names have between dollar signs, but no name has any. In a shell, "
            "put the names in single quotes."
        )
    for name in with_formulas:
        if "$" in FORMULA.sub("", name):
            raise InputError(f"The name {name} has a dollar sign that closes no formula.")
        if has_figure:
            check_formulas(Math(name))


def is_report(item: Any) -> bool:
    """Whether this is a report or a JSON file, which is read and not evaluated."""
    if isinstance(item, (str, PathLike)):
        return os.fspath(item).lower().endswith(".json")
    return isinstance(item, Report)


def _rows_of(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    """A row for each entry, and for each setting of a sweep."""
    rows: dict[str, list[Any]] = {}
    for entry in entries:
        folder = _folder_of(entry.item)
        settings = None if folder is None else read_settings(folder)
        if folder is None or settings is None:
            _add_row(rows, entry)
            continue
        finished_runs = entry.item if isinstance(entry.item, Sweep) else {}
        for setting, run_names in settings.items():
            name = setting
            if entry.name or len(entries) > 1:
                name = f"{entry.name or Path(folder).name}: {setting}"
            if name in rows:
                name = f"{folder}: {setting}"
            rows[name] = [finished_runs.get(run) or joined(folder, run) for run in run_names]
    return rows


def _renamed(entries: Sequence[Entry], names: Sequence[str]) -> list[Entry]:
    """The entries under these names. Several that share a name become one list."""
    by_name: dict[str, list[Any]] = {}
    for name, entry in zip(names, entries, strict=True):
        by_name.setdefault(name, []).append(entry.item)
    return [Entry(name, items if len(items) > 1 else items[0]) for name, items in by_name.items()]


def _add_row(rows: dict[str, list[Any]], entry: Entry) -> None:
    members = list(entry.item) if isinstance(entry.item, (list, tuple)) else [entry.item]
    if not members:
        raise InputError(f"There is nothing to compare under {entry.name or ''!r}.")
    name = entry.name or _default_name(members[0])
    if name in rows:
        name = f"{name} ({len(rows) + 1})"
    rows[name] = members


def _folder_of(item: Any) -> str | None:
    """The folder that holds a sweep, if this could be one."""
    if isinstance(item, Sweep):
        return item.out
    if isinstance(item, (str, PathLike)) and not isinstance(item, Run) and not is_report(item):
        return os.fspath(item)
    return None


def _default_name(item: Any) -> str:
    if isinstance(item, (str, PathLike)):
        return os.fspath(item)
    if isinstance(item, Report):
        return item.results.model.name
    if isinstance(item, Checkpoint):
        return item.location or "a checkpoint"
    return name_of(item)
