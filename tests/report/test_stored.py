import json
from pathlib import Path

import pytest

import fnrobust
from fnrobust import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = Path(__file__).with_name("stored")  # As 5e9573a wrote them, before results were typed.


def holds(now, then):
    """Whether `now` has every field of `then`, with its value."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize(
    "path",
    [
        FIXTURES / "v1/report.json",
        FIXTURES / "v2/state-report.json",
        STORED / "union.json",
        STORED / "curve.json",
    ],
    ids=lambda path: path.stem,
)
def test_an_earlier_report_opens_whole(path, tmp_path):
    report = fnrobust.Report.load(path)
    assert holds(report.to_dict(), json.loads(path.read_text("utf-8")))
    assert sum(report.examples.correct) == report.clean_correct
    assert sum(report.examples.robust) == report.robust_correct
    assert f"{report.robust_accuracy:.2%}" in report._repr_html_()
    report.save(tmp_path / "again.json")
    assert fnrobust.Report.load(tmp_path / "again.json").results == report.results


def test_a_released_comparison_opens_whole_and_its_test_repeats():
    path = FIXTURES / "v1/comparison.json"
    stored = fnrobust.compare(path)
    assert holds(stored.to_dict(), json.loads(path.read_text("utf-8")))
    assert "50.00% (36.6% to 63.4%)  32.00%" in str(stored)
    subjects = [FIXTURES / "v1" / name for name in ("run", "sweep/seed=0", "report.json")]
    again = fnrobust.compare(subjects, limit=50, quiet=True)
    for now, then in zip(again.differences, stored.differences, strict=True):
        assert now.keys() == then.keys() and now.clean.p == pytest.approx(then.clean.p)


def test_earlier_reports_give_the_comparison_that_they_gave():
    again = fnrobust.compare({"a": STORED / "union.json", "b": STORED / "curve.json"})
    assert holds(again.to_dict(), json.loads((STORED / "comparison.json").read_text("utf-8")))
    assert fnrobust.compare(STORED / "comparison.json").rows == again.rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade fnrobust"),
        ({"n": 41}, "not as many"),
        ({"clean_correct": 41}, "cannot be"),
        ({"robust_correct": -1}, "cannot be"),
        ({"audit": "none"}, "audit"),
    ],
)
def test_a_damaged_report_is_refused_as_it_is_opened(change, message, tmp_path):
    stored = json.loads((FIXTURES / "v1/report.json").read_text("utf-8"))
    (tmp_path / "r.json").write_text(json.dumps(stored | change))
    with pytest.raises(InputError, match=message):
        fnrobust.Report.load(tmp_path / "r.json")
