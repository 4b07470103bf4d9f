"""The objectives among the examples, from the command line and in a sweep."""

import re
from pathlib import Path

import pytest
import torch
import toys
from safetensors.torch import load_file

from fnrobust import data, runs

EXAMPLES = Path(__file__).parents[2] / "examples"
AVERAGE, DISTILLATION = EXAMPLES / "moving_average_loss.py", EXAMPLES / "distillation.py"


@pytest.fixture(params=["moving average", "distillation"])
def settings(request, trained):
    if request.param == "moving average":
        return {"objective__name": f"{AVERAGE}:self_adaptive", "objective__options__momentum": 0.5}
    teacher = trained / "best.safetensors"
    return {
        "objective__name": f"{DISTILLATION}:distillation",
        "objective__options__teacher": teacher,
    }


@pytest.mark.parametrize("path", [AVERAGE, DISTILLATION], ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_public_names(path):
    text = path.read_text("utf-8")
    assert len(text.splitlines()) < 60 and not re.search(r"[. ]_[a-z]", text)


def test_an_example_resumes_exactly_and_stacks(settings, cli, train, toy, tmp_path, monkeypatch):
    whole = train(out="whole", train__seed=1, **settings)
    assert whole.status == 0, whole.err
    with toys.interrupted_at(monkeypatch, 8):
        assert train(out="cut", train__seed=1, **settings).status != 0
    assert train("--resume", out="cut", train__seed=1, **settings).status == 0
    toys.assert_same_run(whole.path, tmp_path / "cut")

    stacks, stack = [], torch.func.vmap
    monkeypatch.setattr(
        torch.func, "vmap", lambda *a, **k: (stacks.append(None), stack(*a, **k))[1]
    )
    swept = cli("sweep", *toys.flags(toy, tmp_path / "sweep", **settings), "--grid=train.seed=0,1")
    assert swept.status == 0 and len(stacks) >= 12, swept.err
    first, second = sorted(path.parent for path in tmp_path.glob("sweep/*/state.safetensors"))
    for ours, alone in zip(toys.rows(second), toys.rows(whole.path), strict=True):
        assert ours["train_loss"] == pytest.approx(alone["train_loss"], rel=2e-2)
    assert toys.rows(first)[0]["train_loss"] != toys.rows(second)[0]["train_loss"]


def test_the_moving_average_fills_up_with_each_visit(train):
    run = train(objective__name=f"{AVERAGE}:self_adaptive", objective__options__momentum=0.5)
    average = load_file(run.path / "state.safetensors")["objective/memory/average"]
    torch.testing.assert_close(average.sum(1), torch.full((96,), 1 - 0.5**2))


def test_the_student_learns_from_its_teacher_alone(train, trained, toy):
    """With every label drawn anew, only the teacher knows the classes."""
    taught = {
        "objective__name": f"{DISTILLATION}:distillation",
        "objective__options__teacher": trained / "last.safetensors",
        "objective__options__alpha": 1.0,
    }
    run = train(data__label_noise=1.0, train__epochs=4, optimizer__lr=0.01, **taught)
    teacher, student = (runs.load_checkpoint(r / "last.safetensors") for r in (trained, run.path))
    (test,) = data.eval_batches(data.open_test(str(toy)), teacher.preprocess, 24)
    a, b = (each.module()(test.x / 255).argmax(1) for each in (teacher, student))
    assert (a == b).float().mean() > 0.8 and (a == test.y).float().mean() > 0.6
    assert toys.rows(run.path)[-1]["train_teacher_accuracy"] < 0.55


def test_an_objective_file_of_a_stored_run_may_use_the_former_name(train, tmp_path):
    text = AVERAGE.read_text("utf-8").replace("training.Objective", "training.StatefulObjective")
    (tmp_path / "own.py").write_text(text, encoding="utf-8")
    run = train(objective__name=f"{tmp_path}/own.py:self_adaptive", train__epochs=1)
    assert run.status == 0, run.err
