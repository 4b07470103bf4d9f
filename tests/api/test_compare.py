import copy
import csv
import re

import channels
import numpy as np
import pytest
import torch
from linear import spread_out, withstands

import fnrobust
from fnrobust import InputError
from fnrobust.evaluation import Stage
from fnrobust.report.charts import Panel, Series, as_element

X, Y = channels.tensors()
NAMES = ["=1+1", "a|b_*c* <i> [d](e)", r"[5%] & \input{x} $_#~^--"]


def always(label):
    return lambda x: x.sum((2, 3)) * 1e-3 + 10 * torch.eye(3)[label]


@pytest.fixture(scope="module")
def table():
    subjects = dict(zip(NAMES, [channels.model(), always(0), [always(1), always(0)]], strict=True))
    batches = zip(X.split(16), Y.split(16), strict=True)  # They can be read only once.
    return fnrobust.compare(subjects, batches, eps=0.08, suite="pgd", quiet=True)


def test_rows_and_differences_match_the_closed_form(table):
    robust, zeros = channels.robust(X, Y, 0.08), Y == 0
    assert [row["robust_accuracy"] for row in table.rows] == pytest.approx(
        [int(robust.sum()) / 40, 14 / 40, 13.5 / 40]
    )
    assert [row["runs"] for row in table.rows] == [1, 1, 2]
    first = table.differences[0]
    assert first["robust"]["difference"] == pytest.approx(int(zeros.sum() - robust.sum()) / 40)
    soft = torch.nn.functional.cross_entropy(channels.model()(X), always(0)(X).softmax(1))
    assert first["soft_cross_entropy"] == pytest.approx(soft.item(), rel=1e-4)


def test_in_every_form_a_users_text_stays_text(table, tmp_path):
    for suffix in ("json", "csv", "md", "tex"):
        table.save(tmp_path / f"t.{suffix}")
    assert fnrobust.Comparison.load(tmp_path / "t.json").to_dict() == table.to_dict()
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["Model"] for row in rows] == ["'=1+1", *NAMES[1:]]
    assert float(rows[1]["Robust low"]) < float(rows[1]["Robust"]) == 14 / 40
    markdown = (tmp_path / "t.md").read_text("utf-8").splitlines()
    assert markdown[3].startswith(r"| a\|b\_\*c\* \<i\> \[d\](e) | 1 | 35.00%")
    latex = (tmp_path / "t.tex").read_text("utf-8").splitlines()
    assert latex[6].startswith(
        r"{[}5\%{]} \& \textbackslash{}input\{x\} \$\_\#\textasciitilde{}\textasciicircum{}-{}- & 2"
    )
    assert all(len(re.findall(r"(?<!\\)&", line)) == 5 for line in latex[4:7])
    assert "&lt;i&gt;" in table._repr_html_() and "<i>" not in table._repr_html_()


def test_the_command_converts_a_saved_comparison(cli, table, tmp_path):
    table.save(tmp_path / "t.json")
    table.save(tmp_path / "expected.tex")
    result = cli("compare", tmp_path / "t.json", "--table", tmp_path / "t.tex")
    assert result.out == f"{table}\n"
    assert (tmp_path / "t.tex").read_bytes() == (tmp_path / "expected.tex").read_bytes()
    for name in ("t.xlsx", "t"):
        refused = cli("compare", tmp_path / "t.json", "--table", tmp_path / name)
        assert refused.status == 2 and ".csv" in refused.err


def test_examples_are_paired_by_content_and_not_by_name():
    def report(x, **more):
        return fnrobust.evaluate(channels.model(), (x, Y), suite="clean", **more)

    shorter, other = report(X, limit=20), report(X.flip(3), limit=20)
    assert fnrobust.compare([report(X), shorter]).differences[0]["shared_examples"] == 20
    assert "different examples" in fnrobust.compare([report(X), other]).differences[0]["note"]
    with pytest.raises(InputError, match="at least two"):
        fnrobust.compare([shorter])


def test_a_chart_keeps_names_as_text_and_leaves_out_missing_points():
    names = ["_a$b$", "<script>", "日本\x1b"]
    series = [Series(name, [1, 2, 3], [0.1, None, float("nan")]) for name in names]
    svg = as_element(Panel(series, "Epoch", "Accuracy", percent=True))
    assert svg.startswith("<svg") and "nan" not in svg.replace("dominant", "")
    assert ">_a$b$<" in svg and "&lt;script&gt;" in svg and r"日本\x1b" in svg


def test_a_row_for_each_setting_and_a_column_for_each_threat(tmp_path):
    model, x, y = spread_out()
    seeds = [copy.deepcopy(model) for _ in range(3)]
    for i, each in enumerate(seeds):
        each[1].bias.data[0] += 8 * i
    threats = {"l0 5": ("l0", 5), "patch 3": ("patch", 3)}
    suite = [Stage("greedy", steps=1), Stage("square", steps=1)]
    options = {
        "threats": "l0:5,patch:3",
        "suite": suite,
        "figure": tmp_path / "t.pdf",
        "quiet": True,
    }
    table = fnrobust.compare([*seeds, model], (x, y), names=["$a_b"] * 3 + ["one"], **options)
    truths = {name: [withstands(m, x, y, *t) for m in seeds] for name, t in threats.items()}
    truths["Union"] = [a & b for a, b in zip(*truths.values(), strict=True)]
    for suffix in ("csv", "md", "tex", "svg"):
        table.save(tmp_path / f"t.{suffix}")
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        several, one = csv.DictReader(file)
    for name, truth in truths.items():
        values, cell = [int(each.sum()) / 40 for each in truth], table.rows[0]["columns"][name]
        mean, deviation = np.mean(values), np.std(values, ddof=1)
        assert cell["values"] == values and deviation > 0 and not one[f"{name} deviation"]
        assert [float(several[name]), float(several[f"{name} deviation"])] == pytest.approx(
            [mean, deviation]
        )
        markdown = (tmp_path / "t.md").read_text("utf-8").replace("**", "")
        assert f"| {100 * mean:.2f} ± {deviation:.2%} |" in markdown
        assert rf"$\pm$\,{100 * deviation:.2f}" in (tmp_path / "t.tex").read_text("utf-8")
    assert [point["eps"] for point in table.rows[0]["curves"]["patch"]] == [0, 3]
    assert ">$a_b<" in (tmp_path / "t.svg").read_text("utf-8")
    assert b"/Type3" not in (pdf := (tmp_path / "t.pdf").read_bytes()) and pdf.startswith(b"%PDF")


def test_reports_under_different_threats_fill_one_row_and_are_not_averaged():
    def report(eps):
        return fnrobust.evaluate(channels.model(), (X, Y), eps=eps, suite="pgd", quiet=True)

    weak, strong, again = report("1/50"), report(0.08), report(0.02)
    first, second = fnrobust.compare({"a": [weak, strong], "b": again}).rows
    assert first["runs"] == 1 and first["robust_accuracy"] == weak.robust_accuracy
    assert first["columns"]["linf 0.08"]["values"] == [strong.robust_accuracy]
    assert list(second["columns"]) == ["Clean", "linf 1/50"]
