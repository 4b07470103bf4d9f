"""`fnrobust.compare`: read or evaluate each subject, and set the results side by side."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import evaluation, parallel
from ..errors import InputError, choose, reading
from ..goals import Goal
from ..opening import Location, Subject, find_model
from ..report.comparison import FORMAT_VERSION, FORMATS, Comparison
from ..report.differences import Difference, differences_of
from ..report.record import read_json
from ..report.report import Report
from ..report.results import Results
from ..report.rows import rows_of
from ._compared import check_math, entries_of, is_report, names_of, subjects_by_row
from ._outputs import checked_paths, figure_suffix, refuse_overwriting_inputs, saving
from .cases.case import Case, device_for, open_case
from .cases.choices import DataChoice, MeasurementChoice, Norm, OwnMeasurements, Radius, Suite
from .cases.images import shared_data
from .cases.measure import measure_case
from .cases.progress import silenced

_MOST_PAIRS = 15


class _Evaluated(NamedTuple):
    """A subject's results. Unless they were read from a report, its model and images too."""

    results: Results
    case: Case | None = None
    device: torch.device | None = None


def compare(
    subjects: Iterable[Any] | Mapping[str, Any] | Location,
    data: Any = None,
    *,
    suite: Suite | None = None,
    norm: Norm | None = None,
    eps: Radius | None = None,
    threats: str | Sequence[Any] | None = None,
    goal: str | Goal | None = None,
    target: str | int | None = None,
    bits: int | None = None,
    radii: str | Sequence[str | float] | None = None,
    minimum: bool = False,
    budget: float = 1.0,
    transfer_from: Subject | None = None,
    surrogate: Subject | None = None,
    queries: int | None = None,
    corruptions: Location | None = None,
    measure: OwnMeasurements | None = None,
    split: str | None = None,
    limit: int | None = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    names: str | Sequence[str] | None = None,
    math: bool = False,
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
        goal: As for `evaluate`.
        target: As for `evaluate`.
        bits: As for `evaluate`.
        radii: As for `evaluate`.
        minimum: As for `evaluate`.
        budget: As for `evaluate`.
        transfer_from: As for `evaluate`.
        surrogate: As for `evaluate`.
        queries: As for `evaluate`.
        corruptions: As for `evaluate`.
        measure: As for `evaluate`. Each of their numbers gets a column.
        split: As for `evaluate`.
        limit: Take only so many images.
        read: As for `evaluate`.
        names: A name for each row, of a sweep or a saved comparison too. Those that share one are
            averaged in one row.
        math: In `table` and `figure`, set what a name has between dollar signs as TeX.
        device: By default where your own model is, and else CUDA if there is one.
        json: Write all the figures to this file.
        table: Write the table to this .csv, .md or .tex file.
        figure: Write the curves of accuracy by radius to this .pdf, .svg or .png file.
        trust_code: Run the Python code that someone else's run names.
        quiet: Print nothing.
    """
    entries = entries_of(subjects)
    names = None if names is None else names_of(names, math=math)
    is_saved = len(entries) == 1 and _is_saved_comparison(entries[0].item)
    rows = subjects_by_row(entries, None if is_saved else names)
    members = [member for row in rows.values() for member in row]
    suffixes = [".json", _table_suffix(table), figure_suffix(figure)]
    outputs = checked_paths(json, table, figure)
    wanted = MeasurementChoice(
        suite=suite or "standard",
        norm=norm,
        eps=eps,
        threats=threats,
        goal=goal,
        target=target,
        bits=bits,
        radii=radii,
        minimum=minimum,
        budget=budget,
        transfer_from=transfer_from,
        surrogate=surrogate,
        queries=queries,
        corruptions=corruptions,
        measure=measure,
    )
    items = [entry.item for entry in entries]
    refuse_overwriting_inputs(outputs, [*items, *members, data, *wanted.named_inputs])

    others = [suite, goal, corruptions, measure, data, split, read, limit, device]
    has_options = wanted.attack_flags or any(option is not None for option in others)
    if has_options and all(map(is_report, members)):
        raise InputError("These options say how to evaluate a run, but only reports were given.")

    def check_names(of_rows: Iterable[str]) -> None:
        if math:
            has_table = (suffixes[1] or "").lower() not in ("", ".json", ".csv")
            check_math(of_rows, has_table=has_table, has_figure=figure is not None)

    if is_saved:
        comparison = Comparison.load(members[0])
        comparison = comparison if names is None else comparison.renamed(names)
        check_names(row.name for row in comparison.rows)
    elif len(members) < 2:
        raise InputError("Give at least two runs or reports to compare.")
    else:
        check_names(rows)
        evaluated = _read_reports(members)
        wanted = replace(wanted, suite=suite or _suite_of_reports(evaluated.values()))
        wanted.check([] if figure is None else ["figure"])
        images = DataChoice(data, limit=limit, read=read, split=split)
        with silenced(quiet):
            evaluated |= _evaluate(
                members, images, wanted, device=device, trust_code=trust_code, quiet=quiet
            )
        comparison = _comparison_of(
            {name: [evaluated[_key(member)] for member in row] for name, row in rows.items()}
        )

    for path, suffix in zip(outputs, suffixes, strict=True):
        if path is not None:
            with saving(path, comparison):
                comparison.save(path, suffix=suffix, math=math)
    return comparison


def _table_suffix(path: Location | None) -> str | None:
    """The ending of the table's file, once it is known to be one that can be written."""
    if path is None:
        return None
    suffix = Path(path).suffix
    if not suffix:
        raise InputError(f"{path} must end in one of {', '.join(FORMATS)}.")
    choose("kind of table", suffix, FORMATS)
    return suffix


def _is_saved_comparison(member: Any) -> bool:
    if isinstance(member, Report) or not is_report(member):
        return False
    with reading(member, "a report or a comparison of fnrobust"):
        return "differences" in read_json(Path(member).expanduser(), FORMAT_VERSION)


def _key(member: Any) -> object:
    """A subject that is given twice has one key, and so is evaluated once."""
    return member if isinstance(member, str) else id(member)


def _read_reports(members: Sequence[Any]) -> dict[object, _Evaluated]:
    found = {}
    for member in filter(is_report, members):
        report = member if isinstance(member, Report) else Report.load(member)
        found[_key(member)] = _Evaluated(report.results)
    return found


def _suite_of_reports(reports: Iterable[_Evaluated]) -> str:
    """The suite that the reports share, so that all rows are attacked alike, or else standard."""
    suites = {report.results.suite for report in reports}
    if len(suites) == 1 and suites <= evaluation.SUITES.keys():
        return suites.pop()
    return "standard"


def _evaluate(
    members: Sequence[Any],
    images: DataChoice,
    wanted: MeasurementChoice,
    *,
    device: str | torch.device | None,
    trust_code: bool,
    quiet: bool,
) -> dict[object, _Evaluated]:
    """Evaluate all but the reports, under the threat models of the first.

    All are opened before any is attacked, so that a mistake in the last one shows at once.
    """
    subjects = {_key(member): member for member in members if not is_report(member)}
    shared = replace(images, data=shared_data(images.data, images.limit, images.read_entries))
    opened = {}
    for key, subject in subjects.items():
        source = find_model(subject, trust_code=trust_code)
        place = parallel.pick_device(device_for(device, source, images.data))
        case = open_case(source, shared, wanted, place)
        opened[key] = case, place
        wanted = wanted.under(case.threats)
    evaluated = {}
    for key, (case, place) in opened.items():
        options = evaluation.Options(world=parallel.World(device=place))
        report = measure_case(case, options, keep_images=False, quiet=quiet)
        evaluated[key] = _Evaluated(report.results, case, place)
    return evaluated


def _comparison_of(rows: Mapping[str, Sequence[_Evaluated]]) -> Comparison:
    """Every pair of rows is tested. If those are too many, each row is, against the first."""
    results = {name: [member.results for member in row] for name, row in rows.items()}
    pairs = list(itertools.combinations(rows, 2))
    if len(pairs) > _MOST_PAIRS:
        first, *others = rows
        pairs = [(first, other) for other in others]
    differences = [
        _with_soft_cross_entropy(difference, rows[difference.a][0], rows[difference.b][0])
        for difference in differences_of(results, pairs)
    ]
    return Comparison(rows_of(results), differences)


def _with_soft_cross_entropy(difference: Difference, a: _Evaluated, b: _Evaluated) -> Difference:
    """Add this figure for two single models that are at hand, with the same images and classes."""
    if difference.same_predictions is None or a.case is None or b.case is None:
        return difference
    if a.case.counts_queries or b.case.counts_queries:  # It would take more queries.
        return difference
    same_images = a.results.has_clean_images and a.results.hashes.data == b.results.hashes.data
    if not same_images or a.case.inputs.classes != b.case.inputs.classes:
        return difference
    entropy = evaluation.agreement(
        a.case.model.module, b.case.model.module, a.case.inputs.x, device=a.device
    )
    return difference.model_copy(update={"soft_cross_entropy": entropy})
