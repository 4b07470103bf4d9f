"""The example of a new threat model with its attack, from Python and from the command line."""

import importlib
import json
from pathlib import Path

import pytest
import torch
import toys
from linear import linear

from fnrobust import attacks, random, runs, tree
from fnrobust.evaluation import Stage, evaluate

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_threat_model.py"
NORM, ATTACK = f"{EXAMPLE}:Rows", f"{EXAMPLE}:greedy_rows"
FLAGS = "--norm", NORM, "--eps", "1", "--attack", ATTACK


@pytest.fixture
def example(monkeypatch):
    assert len(EXAMPLE.read_text("utf-8").splitlines()) < 60
    monkeypatch.syspath_prepend(EXAMPLE.parent)  # The compiler imports the module of a function.
    return vars(importlib.import_module(EXAMPLE.stem))


def test_it_finds_the_true_count_of_a_linear_model(example):
    model, x, _ = linear(classes=2)
    y = model(x).argmax(1)
    slope = (model[1].weight[1 - y] - model[1].weight[y]).view_as(x)
    gain = (slope * ((slope > 0).float() - x)).sum((1, 3)).amax(1)
    result = evaluate(model, x, y, example["Rows"](1), [Stage(build=example["greedy_rows"])])
    assert torch.equal(result.robust, attacks.margin(model(x), y) + gain <= 0)
    assert 0 < result.robust_correct < 40 and result.audit.largest_norm == 1


def test_its_search_vmaps_over_radii_and_compiles_whole(example):
    model, x, y = linear(count=4)
    model.requires_grad_(False)

    def attacked(eps):
        attack = example["greedy_rows"](example["Rows"](eps), steps=2)
        return attack(attacks.ModelScore(model, y), x, random.key(0))

    radii = torch.tensor([1.0, 3.0])
    looped = torch.stack([attacked(eps) for eps in radii.tolist()])
    assert (looped != x).any(2).any(3).sum(2).tolist() == [[1] * 4, [3] * 4]
    torch.testing.assert_close(tree.vmap(attacked)(radii), looped)
    compiled = torch.compile(attacked, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(radii[0]), looped[0])


def test_it_trains_and_is_evaluated_from_the_command_line(cli, train, tmp_path):
    data = {"data__source": "fashion-mnist-sample", "data__limit": 640, "data__val_size": 100}
    run = train(*FLAGS, **data)
    assert run.status == 0, run.err
    last = toys.rows(run.path)[-1]
    assert 0.4 < last["val_robust_accuracy"] <= last["val_accuracy"]
    files = "--json", tmp_path / "report.json", "--adversarial", tmp_path / "images.npz"
    done = cli("evaluate", run.path, "--suite", f"pgd,{ATTACK}", "--eps=2", "--limit=40", *files)
    assert done.status == 0, done.err
    report = json.loads((tmp_path / "report.json").read_text("utf-8"))
    assert [stage["name"] for stage in report["stages"]] == ["pgd", ATTACK]
    assert report["robust_correct"] < report["clean_correct"]
    assert report["audit"]["largest_norm"] == 2
    assert "FAB cannot run" in cli("evaluate", run.path).err


def test_a_sweep_over_seeds_trains_each_as_it_would_alone(cli, train, toy, tmp_path):
    done = cli("sweep", *toys.flags(toy, tmp_path / "sweep"), *FLAGS, "--grid", "seed=0,1")
    assert done.status == 0, done.err
    alone = train(*FLAGS, train__seed=1).path
    first, second = (toys.rows(tmp_path / "sweep" / f"seed={i}")[-1] for i in (0, 1))
    assert second["train_loss"] == pytest.approx(toys.rows(alone)[-1]["train_loss"], rel=0.02)
    assert first["train_loss"] != second["train_loss"]
    assert runs.load_checkpoint(alone / "last.safetensors").info["threat"]["norm"] == NORM
