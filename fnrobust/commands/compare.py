"""`fnrobust.compare`."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import evaluation, parallel
from ..errors import InputError, choose, reading
from ..files import write_bytes
from ..report import differences as _differences
from ..report.comparison import FORMAT_VERSION, FORMS, Comparison
from ..report.document import Document, read_json
from ..report.report import Report
from ..report.rows import rows_of
from ..runs import Checkpoint, Run, Sweep
from ..runs.storage.remote import joined
from ..runs.summary import read_settings
from ._attacks import Norm, Radius, Suite, Tests, tests_of
from ._case import Case, case_of, device_for
from ._images import shared_data
from ._measure import measure
from ._outputs import checked, figure_kind, saving, spare_inputs
from ._progress import silenced
from ._subject import Location, Subject, choice_of, name_of

_MOST_PAIRS = 15


def compare(
    subjects: Iterable[Any] | Mapping[str, Any] | Location,
    data: Any = None,
    *,
    suite: Suite | None = None,
    norm: Norm | None = None,
    eps: Radius | None = None,
    threats: str | Sequence[Any] | None = None,
    radii: str | Sequence[str | float] | None = None,
    minimum: bool = False,
    budget: float = 1.0,
    transfer_from: Subject | None = None,
    corruptions: Location | None = None,
    limit: int | None = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    names: str | Sequence[str] | None = None,
    device: str | torch.device | None = None,
    json: Location | None = None,
    table: Location | None = None,
    figure: Location | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> Comparison:
    """Set models side by side, and test whether they differ on the same examples.

    Reports are read. The other subjects are evaluated first, all under the threat models of the
    first of them. The table has a row for each setting and a column for each threat model. The runs
    of a sweep are averaged over their seeds.

    Args:
        subjects: A list of reports, sweeps and whatever `evaluate` takes. A dictionary names the
            rows, and a list as one of its values is averaged. A saved comparison, given alone,
            is opened.
        data: As for `evaluate`. By default each run's own.
        suite: As for `evaluate`, and so by default "standard". Beside reports, it is theirs.
        norm: As for `evaluate`.
        eps: As for `evaluate`.
        threats: As for `evaluate`. Each gets a column, and so does their union.
        radii: As for `evaluate`.
        minimum: As for `evaluate`.
        budget: As for `evaluate`.
        transfer_from: As for `evaluate`.
        corruptions: As for `evaluate`.
        limit: Take only so many images.
        read: As for `evaluate`.
        names: A name for each subject. Those that share one are averaged in one row.
        device: By default where your own model is, and else CUDA if there is one.
        json: Write all the figures to this file.
        table: Write the table to this .csv, .md or .tex file.
        figure: Write the curves of accuracy by radius to this .pdf or .svg file.
        trust_code: Run the Python code that someone else's run names.
        quiet: Print nothing.
    """
    arguments = dict(locals())
    items = _named(subjects) if names is None else _gathered(_named(subjects), names)
    groups = _groups(items)
    members = [member for group in groups.values() for member in group]
    forms = [".json", None if table is None else Path(table).suffix, figure_kind(figure)]
    writers = [form and choose("kind of table", form, FORMS) for form in forms]
    if table is not None and not writers[1]:
        raise InputError(f"{table} must end in one of {', '.join(FORMS)}.")
    outputs = checked(json, table, figure)
    spare_inputs(outputs, [*(item for _, item in items), *members, data, transfer_from])
    options = (
        data,
        read,
        suite,
        norm,
        eps,
        threats,
        radii,
        transfer_from,
        corruptions,
        limit,
        device,
    )
    asked = minimum or budget != 1 or any(option is not None for option in options)
    if all(map(_is_report, members)) and asked:
        raise InputError("These options say how to evaluate a run, but only reports were given.")
    if len(members) == 1 and _is_comparison(members[0]):
        comparison = Comparison.load(members[0])
    elif len(members) < 2:
        raise InputError("Give at least two runs or reports to compare.")
    else:
        documents = {_key(m): _report(m).to_dict() for m in members if _is_report(m)}
        arguments["suite"] = suite or _usual_suite(documents.values())
        tests = tests_of(arguments, figure=figure is not None)
        cases: dict[object, tuple[Case, parallel.World]] = {}
        with silenced(quiet):
            source = shared_data(data, limit, read)
            for key, member in {_key(m): m for m in members if not _is_report(m)}.items():
                choice = choice_of(member, trust_code=trust_code)
                place = parallel.pick_device(device_for(device, choice, data))
                world = parallel.World(device=place)
                cases[key] = (
                    case_of(choice, source, tests, world.device, limit=limit, read=read),
                    world,
                )
                tests = _under(cases[key][0], tests)
            for key, (case, world) in cases.items():
                documents[key] = measure(case, tests, world, whole=False, quiet=quiet).to_dict()
        keys = {label: [*map(_key, group)] for label, group in groups.items()}
        comparison = _comparison(keys, documents, cases)
    for path, write in zip(outputs, writers, strict=True):
        if path is not None and write:
            with saving(path, comparison):
                write_bytes(path, write(comparison))
    return comparison


def _usual_suite(reports: Iterable[Document]) -> str:
    """The suite that some reports share, so that all rows are attacked alike, or else standard."""
    suites = {report["suite"] for report in reports}
    if len(suites) == 1 and suites <= evaluation.SUITES.keys():
        return suites.pop()
    return "standard"


def _under(case: Case, tests: Tests) -> Tests:
    """The tests, with the threat models of this case for all that follow."""
    return tests._replace(threats=case.threats) if case.threats else tests


def _comparison(
    groups: Mapping[str, list[object]],
    documents: Mapping[object, Document],
    cases: Mapping[object, tuple[Case, parallel.World]],
) -> Comparison:
    grouped = {label: [documents[key] for key in keys] for label, keys in groups.items()}
    first, *others = groups
    pairs = list(itertools.combinations(groups, 2))
    pairs = pairs if len(pairs) <= _MOST_PAIRS else [(first, other) for other in others]
    differences = _differences.differences(grouped, pairs)
    for each in differences:
        a, b = (groups[each[side]][0] for side in "ab")
        if "same_predictions" in each and a in cases and b in cases:
            (one, world), (other, _) = cases[a], cases[b]
            alike = documents[a]["hashes"]["data"] == documents[b]["hashes"]["data"]
            if alike and one.threats and one.inputs.classes == other.inputs.classes:
                each["soft_cross_entropy"] = evaluation.agreement(
                    one.model.module, other.model.module, one.inputs.x, device=world.device
                )
    return Comparison(rows_of(grouped), differences)


def _named(subjects: Any) -> list[tuple[str | None, Any]]:
    """Each subject, with its name if the caller gave it one."""
    if isinstance(subjects, (str, PathLike, Sweep, Report, Checkpoint, nn.Module)):
        return [(None, subjects)]
    if isinstance(subjects, Mapping):
        return [(str(name), subject) for name, subject in subjects.items()]
    if not isinstance(subjects, Iterable):
        raise InputError("Give at least two runs or reports to compare, in a list.")
    return [(None, subject) for subject in subjects]


def _gathered(
    items: list[tuple[str | None, Any]], names: str | Sequence[str]
) -> list[tuple[str | None, Any]]:
    """The subjects under these names. Several that share a name become a list."""
    labels = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    if len(labels) != len(items) or not all(labels):
        raise InputError(f"--names must give a name to each subject, {len(items)} in all.")
    shared: dict[str, list[Any]] = {}
    for label, (_, item) in zip(labels, items, strict=True):
        shared.setdefault(str(label), []).append(item)
    return [(label, group if group[1:] else group[0]) for label, group in shared.items()]


def _groups(items: list[tuple[str | None, Any]]) -> dict[str, list[Any]]:
    """The subjects behind each row. A sweep gives a row for each of its settings."""
    groups: dict[str, list[Any]] = {}
    for name, item in items:
        folder = _folder(item)
        if folder is None or (settings := read_settings(folder)) is None:
            label = name or _label(item)
            label = label if label not in groups else f"{label} ({len(groups) + 1})"
            groups[label] = list(item) if isinstance(item, (list, tuple)) else [item]
            if not groups[label]:
                raise InputError(f"There is nothing to compare under {label!r}.")
            continue
        runs = item if isinstance(item, Sweep) else {}
        for setting, names in settings.items():
            label = f"{name or Path(folder).name}: {setting}" if len(items) > 1 else setting
            label = label if label not in groups else f"{folder}: {setting}"
            groups[label] = [runs.get(each) or joined(folder, each) for each in names]
    return groups


def _folder(item: Any) -> str | None:
    if isinstance(item, Sweep):
        return item.out
    located = isinstance(item, (str, PathLike)) and not isinstance(item, Run)
    return os.fspath(item) if located and not _is_report(item) else None


def _label(item: Any) -> str:
    if isinstance(item, (list, tuple)):
        return _label(item[0]) if item else ""
    if isinstance(item, (str, PathLike)):
        return os.fspath(item)
    if isinstance(item, Report):
        return item.model["name"]
    return item.location or "a checkpoint" if isinstance(item, Checkpoint) else name_of(item)


def _key(member: Any) -> object:
    """A subject that is given twice is evaluated once."""
    return member if isinstance(member, str) else id(member)


def _is_report(member: Any) -> bool:
    named = isinstance(member, (str, PathLike)) and os.fspath(member).lower().endswith(".json")
    return named or isinstance(member, Report)


def _report(member: Report | Location) -> Report:
    return member if isinstance(member, Report) else Report.load(member)


def _is_comparison(member: Any) -> bool:
    if isinstance(member, Report) or not _is_report(member):
        return False
    with reading(member, "a report or a comparison of fnrobust"):
        return "differences" in read_json(Path(member).expanduser(), FORMAT_VERSION)
