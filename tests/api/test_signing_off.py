"""A target, PNG files and other tasks, through `fnrobust.evaluate` and the command line."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from linear import linear
from PIL import Image
from scipy.stats import binomtest

import fnrobust
from fnrobust import attacks
from fnrobust.errors import InputError
from fnrobust.evaluation import Stage

NAMES = ["ant", "bee", "cat, house cat", "dog", "0"]
QUICK = [Stage("apgd-ce", steps=10, restarts=1)]


def pictures(count=30):
    model, x, y = linear(count=count)
    return model, (x * 255).round() / 255, y


def read_back(folder):
    files = sorted(folder.glob("*.png"))
    return {int(file.stem): np.array(Image.open(file)).transpose(2, 0, 1) for file in files}


@pytest.mark.parametrize(
    ("order", "choice"),
    [
        (np.inf, {"norm": "linf", "eps": 0.03}),
        (2, {"norm": "l2", "eps": 0.15}),
        (1, {"norm": "l1", "eps": 0.7}),
        (2, {"norm": "l2", "eps": 0.4, "target": 3}),
        (np.inf, {"threats": "linf:0.03,linf:0.01"}),
    ],
)
def test_every_png_is_within_the_radius_and_fools_the_model(order, choice, tmp_path):
    model, x, y = pictures()
    folder = tmp_path / "found"
    report = fnrobust.evaluate(model, (x, y), suite=QUICK, bits=8, adversarial=folder, **choice)
    found = read_back(folder)
    assert 0 < len(found) == report.adversarial_images < report.clean_correct
    assert "target" in choice or len(found) == report.clean_correct - report.robust_correct
    for row, levels in found.items():
        change = levels.astype(float) - (x[row] * 255).round().numpy()
        assert np.linalg.norm(change.ravel(), order) / 255 <= choice.get("eps", 0.03)
        answer = model(torch.from_numpy(levels)[None] / 255).argmax()
        assert answer != y[row] and answer == choice.get("target", answer)


def test_a_folder_loses_the_pngs_of_an_earlier_report_and_no_others(tmp_path):
    model, x, y = pictures()

    def run(eps, bits=8):
        return fnrobust.evaluate(
            model, (x, y), suite=QUICK, eps=eps, bits=bits, adversarial=tmp_path
        )

    assert run(0.1).adversarial_images > run(0.01).adversarial_images == len(read_back(tmp_path))
    with pytest.raises(InputError, match="--bits 8"):
        run(0.1, bits=None)
    Image.new("L", (4, 4)).save(tmp_path / "00099.png")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(InputError, match="holds other pictures"):
        run(0.1)
    assert sorted(tmp_path.iterdir()) == before


def test_a_report_counts_the_images_that_survive_rounding():
    model, x, y = pictures()
    report = fnrobust.evaluate(model, (x, y), suite=["fab-t"], norm="l2", eps=0.15)
    attacked = torch.tensor(report.examples.adversarial)
    survivors = model((report.x_adv * 255).round() / 255).argmax(1) != y
    assert report.survive_rounding == survivors[attacked].sum() < report.adversarial_images
    assert f"{report.survive_rounding} of {attacked.sum()} adversarial images" in str(report)


@pytest.mark.parametrize("target", ["House_Cat", "2", 2, "random", None])
def test_a_report_says_which_class_is_turned_into_which(target, tmp_path):
    model, x, y = pictures()
    threat = attacks.linf(torch.linspace(0.05, 0.15, len(x)))
    fnrobust.evaluate(
        model,
        (x, y),
        suite=QUICK,
        norm=threat,
        classes=NAMES,
        target=target,
        json=tmp_path / "r.json",
    )
    report = fnrobust.Report.load(tmp_path / "r.json")
    rows = torch.arange(len(x)) if target in ("random", None) else (y != 2).nonzero().flatten()
    y, before, after = y[rows], model(x[rows]).argmax(1), torch.tensor(report.examples.predictions)
    assert report.n == len(rows) and report.clean_correct == (before == y).sum()
    aims = torch.tensor(report.examples.targets or after.tolist())
    if target is not None:
        assert (aims != y).all() and len(aims.unique()) == (5 if target == "random" else 1)
        assert 0 < report.target_reached == (after == aims).sum() < len(rows)
        assert report.robust_correct == ((before == y) & (after != aims)).sum()
    assert sum(each.turned for each in report.confusions) == ((after == aims) & (aims != y)).sum()
    for each in report.confusions:
        into = NAMES.index(each.into)
        tried = (y == NAMES.index(each.name)) & ((aims == into) | (target is None))
        assert each.n == tried.sum() and each.turned == (after[tried] == into).sum()
        assert each.already == (before[tried] == into).sum()
        interval = binomtest(each.turned, each.n).proportion_ci(method="wilson")
        assert each.interval == pytest.approx(list(interval), abs=1e-4)
    assert "turned into which" in str(report)


def test_a_name_wins_over_a_number_and_an_unknown_class_is_refused():
    model, x, y = pictures()

    def run(**choice):
        return fnrobust.evaluate(model, (x, y), suite=QUICK, classes=NAMES, **choice)

    assert set(run(target="0").examples.targets) == {4}
    for choice, message in [
        ({"target": "dgo"}, "Unknown target class 'dgo'. Did you mean 'dog'"),
        ({"target": "5"}, "numbered from 0 to 4"),
        ({"target": [1, 2]}, "goals.Targeted"),
        ({"target": 1, "goal": "multi-label"}, "cannot be combined"),
        ({"goal": "regression"}, "regression:TOLERANCE"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**choice)


def test_compare_tests_only_reports_with_the_same_target_and_bits():
    model, x, y = pictures()
    choice = {"suite": "pgd", "eps": 0.1, "target": 3}
    floats = fnrobust.evaluate(model, (x, y), **choice)
    table = fnrobust.compare({"a": model, "b": model, "floats": floats}, (x, y), bits=8, **choice)
    assert [each.robust is not None for each in table.differences] == [True, False, False]


def test_an_npz_file_of_a_regression_is_read_with_its_own_labels(tmp_path):
    model, x, _ = pictures()
    y = model(x).detach() + torch.linspace(0, 0.2, len(x))[:, None]
    images = (x * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.savez(tmp_path / "values.npz", images=images, labels=y.numpy())
    files = {"json": tmp_path / "r.json", "html": tmp_path / "r.html"}
    data = str(tmp_path / "values.npz")
    fnrobust.evaluate(model, data, goal="regression:0.1", suite="pgd", eps=0.01, **files)
    report = json.loads(files["json"].read_text())
    assert 0 < report["robust_correct"] < report["clean_correct"] == len(x) // 2
    with pytest.raises(InputError, match="--goal regression:TOLERANCE"):
        fnrobust.evaluate(model, data)


def test_a_model_of_another_task_is_pointed_to_goals():
    _, x, y = pictures()
    with pytest.raises(InputError, match="--goal multi-label"):
        fnrobust.evaluate(torch.nn.Conv2d(3, 5, 1), (x, y))


@pytest.mark.parametrize("name", ["multi_label.py", "regression.py"])
def test_an_example_of_another_task_runs(name):
    report = runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["report"]
    assert 0 < report.robust_correct < report.clean_correct
