import json
import math
from pathlib import Path

import pytest
import torch

import fnrobust
from fnrobust.report import table as formats
from fnrobust.report.latex import as_latex
from fnrobust.report.results import Results

STORED = Path(__file__).parents[1] / "fixtures/v1/report.json"


def report_with(**fields):
    return fnrobust.Report(Results(**{**fnrobust.Report.load(STORED).results, **fields}))


def test_a_part_reads_as_its_json_does():
    report = report_with(data={"name": "a", "split": "test", "list": "abc"})
    saved = report.to_dict()
    assert dict(report.stages[0]) == saved["stages"][0] and dict(report.data) == saved["data"]
    assert report.stages[0]["robust_accuracy"] == report.stages[0].robust_accuracy == 12 / 40
    assert report.threats is None and "threats" not in saved and "factory" not in report.threat


def test_a_median_that_was_not_found_is_null_and_not_absent():
    report = report_with(minimum_radii=[math.inf] * 40, median_radius=math.inf)
    assert report.to_dict()["median_radius"] is None and "not found" in str(report)
    assert "median_radius" not in report_with().to_dict()


def test_losses_goals_and_own_figures_reach_every_form(tmp_path):
    figures = {
        "mean": torch.tensor(0.125),
        "worst": math.nan,
        "each": torch.arange(40) + 7000,
        "checks": [{"name": "<b>first", "passed": True}],
    }
    report = report_with(
        clean_loss=0.6931, adversarial_loss=2.303, goal="target 3", measurements={"<i>": figures}
    )
    report.save(tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text("utf-8"))["measurements"]["<i>"]
    assert (saved["mean"], saved["worst"], saved["each"][-1]) == (0.125, None, 7039)
    page = report._repr_html_()
    for form in (str(fnrobust.Report.load(tmp_path / "r.json")), page):
        assert all(text in form for text in ("0.6931", "2.303", "target 3", "0.125", "first"))
    assert "7039" not in str(report) and "<i>" not in page and "<b>" not in page

    other = report_with(measurements={"<i>": {"mean": 0.375}})
    comparison = fnrobust.compare({"a": report, "b": other, "both": [report, other]})
    assert comparison.rows[2].columns["<i>: mean"].mean == 0.25
    assert "attacked differently" in comparison.differences[0].note
    assert comparison.rows[2].columns["linf 0.05"].per_run == [12 / 40]  # Goals are not averaged.


def test_columns_line_up_whatever_the_script():
    table = formats.Table(["Name", "n"], [["日本", 1], ["a\x1b", None]], ["A note."])
    assert str(table) == "Name   n\n日本   1\na\\x1b  unmeasured\nA note."


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (formats.as_text, "=a_b  <1"),
        (formats.as_csv, "'=a_b,<1"),
        (formats.as_markdown, "|  |  |\n| --- | --- |\n| =a\\_b | \\<1 |"),
        (as_latex, "2pt}\n=a\\_b & \\textless{}1 \\\\\n\\hline"),
        (formats.as_html, "<table><tr><td>=a_b</td><td>&lt;1</td></tr></table>"),
    ],
)
def test_a_table_with_no_header_is_written_in_every_format(write, expected):
    assert expected in write(formats.Table([], [["=a_b", "<1"]]))
