"""The rows of a comparison. Each sums up one evaluation, or one for each seed of a setting."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from ._curves import counts_by_radius, radius_grid
from .differences import attacked_like_the_first
from .record import Record
from .results import THEN, UNTARGETED, Attacked, Results
from .statistics import mean_interval

ColumnKind = Literal["clean", "threat", "union", "proved", "radius", "corruptions", "measurement"]
"""What a column holds, in the order in which a table shows them."""

PROVED = "Proved, "
"""In the name of a column of proved accuracies, this comes before the threat model."""


class OverRuns(Record):
    """A figure's mean and sample standard deviation over runs. One run has no deviation."""

    mean: float
    deviation: float | None
    per_run: list[float] = Field(validation_alias="values", serialization_alias="values")


class Column(OverRuns):
    """One figure of a row.

    Attributes:
        interval: The 95% interval of an accuracy: over the images, or over several runs.
        runs: The weights behind each value.
    """

    kind: ColumnKind
    interval: list[float] | None
    runs: list[str]


class MeanPoint(OverRuns):
    """The accuracy at one radius."""

    eps: float


class Row(Record):
    """A model, or a setting of a sweep. Without an attack, the robust figures are None.

    Attributes:
        title: That of the suite, or of the method of proof.
        attack: The title, with the threat model.
        curves: The accuracy by radius, for each norm.
    """

    name: str
    runs: int
    n: int
    title: str
    attack: str
    clean_accuracy: float
    clean_interval: list[float] | None
    robust_accuracy: float | None
    robust_interval: list[float] | None
    warnings: list[str]
    columns: dict[str, Column]
    curves: dict[str, list[MeanPoint]]


class _Figure(NamedTuple):
    """One run's part of a column. `interval` is that of an accuracy over the images."""

    kind: ColumnKind
    weights: str
    value: float
    interval: list[float] | None = None


def rows_of(groups: Mapping[str, Sequence[Results]]) -> list[Row]:
    """A row for each named group of evaluations."""
    everything = [results for group in groups.values() for results in group]
    # A threat model has one column, which is named as its radius was first written.
    threat_names: dict[object, str] = {}
    for results in everything:
        for attacked in results.by_threat if results.proof is None else [results]:
            threat_names.setdefault(attacked.threat.identity, attacked.threat_name)
    grid = radius_grid(everything)
    return [_row(name, group, threat_names, grid) for name, group in groups.items()]


def _row(
    name: str, group: Sequence[Results], threat_names: Mapping[object, str], grid: Sequence[float]
) -> Row:
    runs = attacked_like_the_first(group)
    first = runs[0]
    clean = _column([_clean_figure(run) for run in runs])
    robust = None
    if first.is_attacked:
        robust = _column([_robust_figure("threat", run, run) for run in runs])
    title = _with_goal(first.title, first) if first.proof is None else first.proof.title
    has_threat = first.is_attacked or first.proof is not None
    warnings = [warning for results in group for warning in results.warnings]
    return Row(
        name=name,
        runs=len(runs),
        n=first.n,
        title=title,
        attack=f"{title}, {first.threat_name}" if has_threat else title,
        clean_accuracy=clean.mean,
        clean_interval=clean.interval,
        robust_accuracy=None if robust is None else robust.mean,
        robust_interval=None if robust is None else robust.interval,
        warnings=list(dict.fromkeys(warnings)),
        columns=_columns(group, threat_names),
        curves=_curves(group, grid),
    )


def _columns(group: Sequence[Results], threat_names: Mapping[object, str]) -> dict[str, Column]:
    figures: dict[str, list[_Figure]] = {}
    for run in attacked_like_the_first(group):
        if run.has_clean_images:
            figures.setdefault("Clean", []).append(_clean_figure(run))
    robust, proved = _robust_figures(group, threat_names), _proved_figures(group, threat_names)
    for name, figure in [*robust, *proved, *_other_figures(group)]:
        figures.setdefault(name, []).append(figure)
    return {name: _column(of_runs) for name, of_runs in figures.items()}


def _robust_figures(
    group: Sequence[Results], threat_names: Mapping[object, str]
) -> Iterator[tuple[str, _Figure]]:
    """The accuracy under each threat model and each union, with the name of its column."""
    suites: dict[str, str] = {}

    def column_name(threat_name: str, results: Results, attacked: Attacked) -> str:
        """Figures of different suites are not averaged, so a second suite gets its own column."""
        suite = _suite_as_asked(results, attacked)
        first_suite = suites.setdefault(threat_name, suite)
        return threat_name if suite == first_suite else f"{threat_name}, {suite}"

    for results in group:
        for attacked in results.by_threat:
            name = column_name(threat_names[attacked.threat.identity], results, attacked)
            yield name, _robust_figure("threat", results, attacked)
    for results in group:
        if results.threats is not None:
            members = {member.threat.identity for member in results.threats}
            is_of_all = members == threat_names.keys()
            name = column_name("Union" if is_of_all else results.threat_name, results, results)
            yield name, _robust_figure("union" if is_of_all else "threat", results, results)


def _proved_figures(
    group: Sequence[Results], threat_names: Mapping[object, str]
) -> Iterator[tuple[str, _Figure]]:
    """The proved accuracy under each threat model. A second method gets its own column."""
    methods: dict[str, str] = {}
    for results in group:
        if results.proof is None or results.proved_accuracy is None:
            continue
        name = f"{PROVED}{threat_names[results.threat.identity]}"
        if methods.setdefault(name, results.proof.title) != results.proof.title:
            name = f"{name}, {results.proof.title}"
        accuracy, interval = results.proved_accuracy, results.proved_interval
        yield name, _Figure("proved", results.model.weights, accuracy, interval)


def _other_figures(group: Sequence[Results]) -> Iterator[tuple[str, _Figure]]:
    """The median radius, the corruptions, and each number of a further measurement."""
    searched = [results for results in group if results.minimum_radii is not None]
    all_have_medians = all(results.median_radius is not None for results in searched)
    for results in group:
        weights = results.model.weights
        if all_have_medians and results.median_radius is not None:
            yield "Median radius", _Figure("radius", weights, results.median_radius)
        if results.corruptions is not None:
            yield "Corruptions", _Figure("corruptions", weights, results.corruptions.mean_accuracy)
        for measurement, figures in results.measurements.items():
            for name, value in figures.items():
                if isinstance(value, int | float):
                    yield f"{measurement}: {name}", _Figure("measurement", weights, value)


def _clean_figure(results: Results) -> _Figure:
    return _Figure("clean", results.model.weights, results.clean_accuracy, results.clean_interval)


def _robust_figure(kind: ColumnKind, results: Results, attacked: Attacked) -> _Figure:
    return _Figure(kind, results.model.weights, attacked.robust_accuracy, attacked.robust_interval)


def _column(figures: Sequence[_Figure]) -> Column:
    values = [figure.value for figure in figures]
    interval = figures[0].interval
    if interval is not None:
        mean, half_width = mean_interval(values)
        if half_width is not None:
            interval = [max(mean - half_width, 0), min(mean + half_width, 1)]
    runs = [figure.weights for figure in figures]
    return Column(**_over_runs(values), kind=figures[0].kind, interval=interval, runs=runs)


def _over_runs(values: list[float]) -> OverRuns:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return OverRuns(mean=statistics.fmean(values), deviation=deviation, per_run=values)


def _curves(group: Sequence[Results], grid: Sequence[float]) -> dict[str, list[MeanPoint]]:
    """For each norm, the mean curve of the runs that had the same suite as the first with it."""
    accuracies: dict[str, dict[float, list[float]]] = {}
    suites: dict[str, str] = {}
    for results in group:
        suite = _suite_as_asked(results, results)
        for norm, counts in counts_by_radius(results, grid).items():
            if suites.setdefault(norm, suite) != suite:
                continue
            by_radius = accuracies.setdefault(norm, {})
            for radius, count in counts.items():
                by_radius.setdefault(radius, []).append(count / results.n)
    return {
        norm: [MeanPoint(**_over_runs(by_radius[eps]), eps=eps) for eps in sorted(by_radius)]
        for norm, by_radius in accuracies.items()
    }


def _suite_as_asked(results: Results, attacked: Attacked) -> str:
    """The title, without the attacks that were added for this model."""
    return _with_goal(attacked.title.partition(THEN)[0], results)


def _with_goal(title: str, results: Results) -> str:
    """The title, which names the goal already unless no attack was made."""
    is_named = results.goal == UNTARGETED or results.goal in title
    return title if is_named else f"{title}, {results.goal}"
