"""Sorting the subjects of `compare` into the named rows of its table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..errors import InputError
from ..opening import name_of
from ..report.report import Report
from ..runs import Checkpoint, Run, Sweep
from ..runs.storage.remote import joined
from ..runs.sweeps.summary import read_settings


class Entry(NamedTuple):
    """What the caller listed: a subject, a report, a sweep, or a list to be averaged.

    Attributes:
        name: The name of its row, if the caller gave one.
    """

    name: str | None
    item: Any


def entries_of(subjects: Any, names: str | Sequence[str] | None) -> list[Entry]:
    """The arguments `subjects` and `names` of `compare`, as one list."""
    if isinstance(subjects, (str, PathLike, Sweep, Report, Checkpoint, nn.Module)):
        entries = [Entry(None, subjects)]
    elif isinstance(subjects, Mapping):
        entries = [Entry(str(name), item) for name, item in subjects.items()]
    elif isinstance(subjects, Iterable):
        entries = [Entry(None, item) for item in subjects]
    else:
        raise InputError("Give at least two runs or reports to compare, in a list.")
    return entries if names is None else _renamed(entries, names)


def subjects_by_row(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    """The subjects and reports behind each row. A sweep gives a row for each of its settings."""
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
            if len(entries) > 1:
                name = f"{entry.name or Path(folder).name}: {setting}"
            if name in rows:
                name = f"{folder}: {setting}"
            rows[name] = [finished_runs.get(run) or joined(folder, run) for run in run_names]
    return rows


def is_report(item: Any) -> bool:
    """Whether this is a report or a JSON file, which is read and not evaluated."""
    if isinstance(item, (str, PathLike)):
        return os.fspath(item).lower().endswith(".json")
    return isinstance(item, Report)


def _renamed(entries: Sequence[Entry], names: str | Sequence[str]) -> list[Entry]:
    """The entries under these names. Several that share a name become one list."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")]
    if len(names) != len(entries) or not all(names):
        raise InputError(f"--names must give a name to each subject, {len(entries)} in all.")
    by_name: dict[str, list[Any]] = {}
    for name, entry in zip(names, entries, strict=True):
        by_name.setdefault(str(name), []).append(entry.item)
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
