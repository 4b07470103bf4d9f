"""`fnrobust compare`."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnrobust import InputError
from fnrobust._files import check_writable, write_text

from . import _options as option
from ._console import out, stopping_quietly, table

if TYPE_CHECKING:
    from ._measure import Case

FORMAT_VERSION = 1

_MOST_PAIRS = 15


def compare(
    items: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN | CHECKPOINT | SWEEP | REPORT.json ...",
            help="Reports are read. The others are evaluated first.",
        ),
    ],
    data: option.Data = None,
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="As for evaluate. [pgd]")
    ] = None,
    norm: option.Norm = None,
    eps: option.Eps = None,
    limit: option.Limit = None,
    device: option.Device = None,
    json_file: option.Json = None,
) -> None:
    """Set models side by side, and test whether they differ on the same examples.

    The runs of a sweep are averaged over their seeds.
    """
    from fnrobust import evaluation, parallel
    from fnrobust.evaluation import _comparison as comparison
    from fnrobust.evaluation._report import read_report

    from ._measure import case_of, measure, suite_of
    from ._subject import Choice

    groups = _groups(items)
    names = [name for members in groups.values() for name in members]
    if len(names) < 2:
        raise InputError("Give at least two runs or reports to compare.")
    reports = {name: read_report(Path(name)) for name in names if name.lower().endswith(".json")}
    if len(reports) == len(names) and any(
        v is not None for v in (data, suite, norm, eps, limit, device)
    ):
        raise InputError("These options say how to evaluate a run, but only reports were given.")
    if json_file is not None:
        check_writable(json_file)
        option.spare_inputs([json_file], [*items, *names, data])
    attacks = suite_of(suite or "pgd", norm=norm, eps=eps)
    world = parallel.World(device=parallel.pick_device(device))
    cases: dict[str, Case] = {}
    with stopping_quietly():
        for name in (name for name in names if name not in reports):
            cases[name] = case_of(Choice(target=name), source=data, norm=norm, eps=eps, limit=limit)
            # All are attacked alike, whatever each was trained for.
            norm, eps = cases[name].threat.norm, cases[name].eps
        for name, case in cases.items():
            reports[name] = measure(case, world, suite=attacks, keep_images=0)[1]
    grouped = {label: [reports[name] for name in members] for label, members in groups.items()}
    labels = list(groups)
    pairs = list(itertools.combinations(labels, 2))
    pairs = pairs if len(pairs) <= _MOST_PAIRS else [(labels[0], other) for other in labels[1:]]
    rows = [comparison.row(label, members) for label, members in grouped.items()]
    differences = comparison.differences(grouped, pairs)
    for each in differences:
        a, b = (cases.get(groups[each[k]][0]) for k in "ab")
        if (
            a
            and b
            and "same_predictions" in each
            and a.x.equal(b.x)
            and a.source.classes == b.source.classes
        ):
            modules = (case.subject.module.to(world.device) for case in (a, b))
            each["soft_cross_entropy"] = evaluation.agreement(*modules, a.x)  # type: ignore[call-arg, arg-type]
    _print(rows, differences)
    if json_file is not None:
        document = {"format_version": FORMAT_VERSION, "rows": rows, "differences": differences}
        write_text(json_file, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def _groups(items: list[str]) -> dict[str, list[str]]:
    """The runs or reports behind each row. A sweep gives a row for each of its settings."""
    from fnrobust.runs._summary import read_settings

    groups: dict[str, list[str]] = {}
    for item in items:
        if not (summary := Path(item, "summary.json")).is_file():
            groups[item if item not in groups else f"{item} ({len(groups) + 1})"] = [item]
            continue
        for setting, names in read_settings(summary).items():
            label = f"{Path(item).name}: {setting}" if len(items) > 1 else setting
            label = label if label not in groups else f"{item}: {setting}"
            groups[label] = [str(Path(item, name)) for name in names]
    return groups


def _print(rows: list[dict[str, Any]], differences: list[dict[str, Any]]) -> None:
    def figure(row: dict[str, Any], name: str) -> str:
        if row[f"{name}_accuracy"] is None:
            return "unmeasured"
        low, high = row[f"{name}_interval"]
        return f"{row[f'{name}_accuracy']:.2%} ({low:.1%} to {high:.1%})"

    table(
        ["Model", "Runs", "Images", "Attack", "Clean (95% interval)", "Robust (95% interval)"],
        [
            [r["name"], r["runs"], r["n"], r["attack"], figure(r, "clean"), figure(r, "robust")]
            for r in rows
        ],
    )
    for each in differences:
        out.print(f"{each['b']} against {each['a']}:", style="bold")
        for name in ("clean", "robust"):
            if test := each.get(name):
                verdict = "significant" if test["significant"] else "not significant"
                change = f"{100 * test['difference']:+.2f} points"
                out.print(
                    f"  {name} {change}, {verdict} ({test['test']}, adjusted p = {test['p']:.3g})"
                )
        if "same_predictions" in each:
            entropy = each.get("soft_cross_entropy")
            more = "" if entropy is None else f"; soft cross-entropy {entropy:.4f}"
            out.print(
                f"  agreement: the same class for {each['same_predictions']:.2%} of images{more}"
            )
        if note := each.get("note"):
            out.print(f"  {note}")
    for row in rows:
        for warning in row["warnings"]:
            out.print(f"Warning: {row['name']}: {warning}", style="yellow")
