"""The checklist passes a sound model and fails masked ones, and the gate acts on it."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from linear import linear, truly_robust

import fnrobust
from fnrobust import GateError, InputError
from fnrobust.evaluation import Stage
from fnrobust.evaluation.measurements import checklist
from fnrobust.report.caveats import DISTRUSTING, INFORMING

EPS = 0.03
MODEL, X, Y = linear()
MODEL.requires_grad_(False)
TRUTH = int(truly_robust(MODEL, X, Y, EPS).sum())
EXACT = [Stage("apgd-t", steps=3, loss="margin")]


@pytest.fixture(autouse=True)
def _short_attacks(monkeypatch):
    for name, value in {"STEPS": 5, "QUERIES": 150, "DRAWS": 5}.items():
        monkeypatch.setattr(checklist, name, value)


def evaluate(model=MODEL, **options):
    options = {"eps": EPS, "suite": EXACT, "quiet": True} | options
    return fnrobust.evaluate(model, (X, Y), **options)


def outcomes(report, passed):
    return {check.name for check in report.checklist if check.passed is passed}


def test_a_sound_model_passes_with_the_counts_of_the_closed_form(tmp_path):
    report = evaluate(checklist=True, fail_under=TRUTH / 40, state=tmp_path / "state")
    assert not outcomes(report, False) and outcomes(report, None) == {"transfer"}
    assert not report.warnings and report.gate.passed
    counts = {check.name: check.counts for check in report.checklist}
    truths = [int(truly_robust(MODEL, X, Y, EPS * factor).sum()) for factor in (0.5, 1, 2)]
    assert [counts["radius"][name] for name in ("half", "standing", "double")] == truths
    assert counts["unbounded"] == {"standing": 0} and counts["noise"]["standing"] > TRUTH

    report.save(tmp_path / "r.json")
    assert fnrobust.Report.load(tmp_path / "r.json").to_dict() == report.to_dict()
    assert evaluate(checklist=True, state=tmp_path / "state").checklist == report.checklist
    assert "Checklist: passed" in str(report) and "Twice the steps" in report._repr_html_()


def noisy_gradient(z):
    """The noise leaves the logits alone, and swamps their gradient."""
    return MODEL(z + (z - z.detach()) * 30 * torch.randn_like(z))


@pytest.mark.parametrize(
    ("model", "failing"),
    [
        (lambda z: MODEL((z * 255).round() / 255), {"vanishing", "queries"}),
        (lambda z: 1e5 * MODEL(z), {"vanishing"}),
        (lambda z: MODEL(2 * z.detach() - z), {"queries", "unbounded"}),
        (noisy_gradient, {"stochastic", "queries"}),
    ],
    ids=["shattered", "saturated", "misleading", "stochastic"],
)
def test_masking_fails_the_checklist_and_so_the_gate(model, failing):
    with pytest.raises(GateError, match=r"cannot be trusted.*checklist_failed") as raised:
        evaluate(model, suite=[Stage("square", steps=1)], checklist=True, fail_under=0)
    assert failing <= outcomes(raised.value.report, False)


def test_a_union_is_checked_under_each_threat_model_and_transfer_if_there_is_a_source():
    report = evaluate(eps=None, threats="l2:0.1,l1:0.3", transfer_from=MODEL, checklist=True)
    assert {check.threat for check in report.checklist} == {"l2 0.1", "l1 0.3"}
    assert all(check.passed for check in report.checklist)


def test_a_suite_that_the_checklist_outdoes_is_called_weak():
    report = evaluate(suite=[Stage("square", steps=1)], checklist=True)
    assert report.warning_codes == ["weak_suite"] and not outcomes(report, False)
    assert report.title == "Square"


def test_the_command_exits_with_3_below_the_bar_and_still_reports(cli, tmp_path):
    (tmp_path / "net.py").write_text("from linear import linear\nbuild = lambda: linear()[0]")
    images = (X * 255).round().byte()
    np.savez(tmp_path / "d.npz", images=images.permute(0, 2, 3, 1).numpy(), labels=Y.numpy())
    command = ["evaluate", "--model", f"{tmp_path}/net.py:build", "--data", tmp_path / "d.npz"]
    command += ["--suite", "pgd", "--json", tmp_path / "r.json", "--fail-under"]
    failed = cli(*command, 0.9)
    saved = json.loads((tmp_path / "r.json").read_text("utf-8"))
    assert failed.status == 3 and "is below 90%" in failed.err and "Robust accuracy" in failed.out
    assert saved["gate"]["passed"] is False
    assert cli(*command, saved["robust_accuracy"]).status == 0


def test_a_gate_error_keeps_its_report_between_processes():
    with pytest.raises(GateError, match=r"accuracy with no attack of 90.00% is below") as raised:
        evaluate(eps=None, suite="clean", fail_under=0.95)
    assert pickle.loads(pickle.dumps(raised.value)).report.clean_correct == 36


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_under": 40}, "0.4 for 40%"),
        ({"fail_under": float("nan")}, "fraction"),
        ({"fail_under": "0.4"}, "fraction"),
        ({"fail_under": 0.4, "transfer_from": MODEL}, "never sees the model"),
        ({"checklist": True, "suite": "clean", "eps": None}, "no effect"),
        ({"checklist": True, "eps": 0}, "above 0"),
        ({"checklist": True, "norm": "l0", "eps": 1, "suite": "short"}, "choose pixels"),
    ],
)
def test_what_cannot_act_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(**options)


def test_the_manual_lists_every_code_with_its_effect_on_the_gate():
    page = (Path(__file__).parents[2] / "docs/reports.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `(\w+)` \| (fails|passes) \|", page, re.MULTILINE))
    assert listed == dict.fromkeys(DISTRUSTING, "fails") | dict.fromkeys(INFORMING, "passes")


def test_a_warning_keeps_its_code_in_a_union_and_on_a_curve():
    idle = [Stage(build=lambda threat: lambda score, x, key: x)]
    union = evaluate(eps=None, threats="linf:0.03,l2:0", suite=idle)
    curve = evaluate(eps=0, radii=[EPS], suite=idle)
    for report, start in ((union, "Under linf 0.03: "), (curve, "At radius 0.03: ")):
        assert report.warning_codes == ["idle_attack"] and report.warnings[0].startswith(start)
