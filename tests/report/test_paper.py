"""Tables and figures that go into a paper as they are."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import fnrobust
from fnrobust import InputError
from fnrobust.report.notation import with_symbols
from fnrobust.report.results import Results

STORED = fnrobust.Report.load(Path(__file__).parents[1] / "fixtures/v1/report.json").results
AWKWARD = r"[5%] & \input{x} $_#~^-- α→Ω ℓ₂ <é|*>"


def report(robust, title="Square"):
    threat = {"norm": "linf", "eps": 8 / 255, "eps_as_given": str(8 / 255)}
    fields = {"robust_correct": robust, "threat": threat, "title": title, "curve": []}
    return fnrobust.Report(Results(**{**STORED, **fields}))


def written(path, subjects, **options):
    fnrobust.compare(subjects, table=path, **options)
    return path.read_text("utf-8")


def test_the_table_has_symbols_aligned_figures_and_the_best_in_bold(tmp_path):
    subjects = {"a": [report(1), report(3)], "b": [report(10), report(14)]}
    lines = written(tmp_path / "t.tex", subjects).splitlines()
    assert lines[0] == r"\begin{tabular}{lr@{\,}lr@{\,}l}"
    assert lines[2].endswith(r"\multicolumn{2}{c}{$\ell_\infty$ ($\varepsilon$ = 8/255)} \\")
    assert lines[4].endswith(r" & 5.00 & {\scriptsize $\pm$\,3.54} \\")
    assert lines[5].endswith(r" & \textbf{30.00} & {\scriptsize $\pm$\,7.07} \\")
    assert "".join(lines).count("textbf") == 1  # The clean accuracies are all the same.
    assert "Attack: Square. Each run is tested on 40 images. Each row has 2 runs." in lines[8]
    markdown = written(tmp_path / "t.md", subjects)
    assert "| ℓ∞ (ε = 8/255) |\n| --- | ---: | ---: |" in markdown and "**30.00** ±" in markdown
    first, second = str(fnrobust.compare(subjects)).splitlines()[1:3]
    assert first.index("5.00 ± 3") == second.index("30.00 ± 7") + 1


def test_a_weaker_attack_is_named_and_wins_no_bold_type(tmp_path):
    text = written(tmp_path / "t.tex", {"a": report(1), "b": report(9, title="PGD-50")})
    assert "b & PGD-50 &" in text and "textbf" not in text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linf 0.2", "ℓ∞ (ε = 0.2)"),
        ("linf 0.0313725", "ℓ∞ (ε = 8/255)"),
        ("linf 0.0312345", "ℓ∞ (ε = 0.0312345)"),
        ("l2 0.5, Square", "ℓ₂ (ε = 0.5), Square"),
        ("patch 5", "5×5 patch"),
        ("mine_l1 3", "mine_l1 3"),
    ],
)
def test_a_threat_model_is_written_as_papers_write_it(name, expected):
    assert with_symbols(name) == expected


def test_a_name_holds_mathematics_only_when_that_is_asked_for(tmp_path):
    subjects, names = [report(1), report(2)], r"A_1 ($\beta_{1,2}$) 5%,b"
    options = {
        "names": names,
        "math": True,
        "figure": tmp_path / "f.svg",
        "json": tmp_path / "j.json",
    }
    assert r"A\_1 ($\beta_{1,2}$) 5\% &" in written(tmp_path / "t.tex", subjects, **options)
    assert ">β<" in (tmp_path / "f.svg").read_text("utf-8")
    plain = written(tmp_path / "t.tex", tmp_path / "j.json", figure=tmp_path / "f.svg")
    assert r"(\$\textbackslash{}beta\_\{1,2\}\$)" in plain
    assert r"$\beta_{1,2}$" in (tmp_path / "f.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("names", "outputs", "message"),
    [
        (["$a$", "b"], {"table": "t.csv"}, "acts on --figure"),
        (["a", "b"], {"table": "t.tex"}, "single quotes"),
        (["$a", "b"], {"table": "t.tex"}, "closes no formula"),
        ([r"$\nonsense$", "b"], {"figure": "f.png"}, "cannot show the formula"),
    ],
)
def test_mathematics_that_cannot_be_set_is_refused_at_once(names, outputs, message, tmp_path):
    paths = {flag: tmp_path / name for flag, name in outputs.items()}
    with pytest.raises(InputError, match=message):
        fnrobust.compare(["no run", "nor this"], names=names, math=True, **paths)


def test_the_rows_of_a_sweep_and_of_a_saved_comparison_can_be_named(tmp_path):
    rows = []
    for robust, setting in enumerate(["attack=fgsm, lr=1", "attack=pgd, lr=1"]):
        report(robust).save(tmp_path / f"{robust}.json")
        figures = {"failed": [], "accuracy": None, "robust_accuracy": None}
        rows.append({"setting": setting, "runs": [f"{robust}.json"], **figures})
    (tmp_path / "summary.json").write_text(json.dumps({"format_version": 1, "rows": rows}))
    table = fnrobust.compare(tmp_path, names="FGSM,PGD", json=tmp_path / "all.json")
    assert {row.name: row.robust_accuracy for row in table.rows} == {"FGSM": 0, "PGD": 1 / 40}
    assert fnrobust.compare(tmp_path, names="S").rows[0].name == "S: attack=fgsm, lr=1"
    with pytest.raises(InputError, match="2 rows in turn: attack=fgsm, lr=1; attack=pgd"):
        fnrobust.compare(tmp_path, names="a,b,c")

    (difference,) = fnrobust.compare(tmp_path / "all.json", names="PGD,x").differences
    assert (difference.a, difference.b) == ("PGD", "x")
    with pytest.raises(InputError, match="2 different names"):
        fnrobust.compare(tmp_path / "all.json", names="a,a")


def test_a_figure_comes_as_png_and_its_lines_differ_without_their_colours(tmp_path):
    table = fnrobust.compare({name: report(i) for i, name in enumerate("abcd")})
    table.save(tmp_path / "f.png")
    with Image.open(tmp_path / "f.png") as image:
        assert image.format == "PNG" and image.width > 1200
    table.save(tmp_path / "f.svg")
    svg = (tmp_path / "f.svg").read_text("utf-8")
    assert len(set(re.findall("stroke-dasharray: ([^;]+)", svg))) == 3 and ">8/255<" in svg


@pytest.mark.slow
def test_the_latex_compiles_with_no_package(tmp_path):
    stored = Path(__file__).with_name("stored")
    written(tmp_path / "a.tex", {AWKWARD: stored / "union.json", "*": stored / "curve.json"})
    subjects = {r"TRADES ($\beta = 6$)": [report(1), report(3)], "[b]": report(9)}
    written(tmp_path / "b.tex", subjects, math=True)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{a}\par\input{b}\end{document}"
    )
    command = [
        "pdflatex",
        "-halt-on-error",
        "-interaction=nonstopmode",
        "-no-shell-escape",
        "paper",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Missing character" not in (tmp_path / "paper.log").read_text("latin-1")
