"""A command with no recipe follows the starter, and what was stored before keeps its meaning."""

import pytest
import toys
from torch import nn

import fnrobust
from fnrobust import config

SHORT = {"epochs": 1, "batch_size": 16, "quiet": True}


def optimizer_of(run):
    return config.load(f"{run.out}/config.toml").optimizer.name


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "muon"),
        ({"model": "Small_CNN"}, "muon"),
        ({"model": "quick_cnn"}, "muon"),
        ({"set": {"data.limit": 32}, "eps": 0.01}, "muon"),
        ({"set": {"optimizer.lr": 0.01}}, "adamw"),
        ({"attack": "pgd"}, "adamw"),
        ({"set": {"optimizer.name": "sgd"}}, "sgd"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(192, 3))}, "adamw"),
        ({"model": "wrn_10_1"}, "adamw"),
    ],
)
def test_the_starter_is_for_our_small_networks_when_no_method_is_chosen(
    toy, tmp_path, given, expected
):
    assert optimizer_of(fnrobust.train(data=toy, out=tmp_path, **SHORT, **given)) == expected


def test_fine_tuning_does_not_follow_it(toy, trained, tmp_path):
    run = fnrobust.train(data=toy, weights=trained / "last.safetensors", out=tmp_path, **SHORT)
    assert optimizer_of(run) == "adamw"


@pytest.mark.parametrize(("text", "expected"), [("", "adamw"), ('recipe = "starter"', "muon")])
def test_a_file_follows_it_only_by_name(toy, tmp_path, text, expected):
    (file := tmp_path / "c.toml").write_text(text)
    assert optimizer_of(fnrobust.train(file, data=toy, out=tmp_path / "run", **SHORT)) == expected


def test_a_file_of_that_name_is_not_read(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starter").write_text('[optimizer]\nname = "sgd"')
    assert optimizer_of(fnrobust.train(data=toy, **SHORT)) == "muon"


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize("expected", ["adamw", "muon"])
def test_the_same_command_resumes_with_the_optimiser_that_it_began_with(
    toy, tmp_path, monkeypatch, command, expected
):
    given = {"data": toy, "out": tmp_path, "resume_if_exists": True, **SHORT}
    given |= {"grid": {"seed": [0]}} if command == "sweep" else {}
    with monkeypatch.context() as earlier, toys.interrupted_at(monkeypatch, 1):
        if expected == "adamw":
            earlier.setattr(f"fnrobust.config._{command}.starter_for", lambda layers: [])
        with pytest.raises(fnrobust.runs.Interrupted):
            getattr(fnrobust, command)(**given)
    done = getattr(fnrobust, command)(**given)
    run = done["seed=0"] if command == "sweep" else done
    assert optimizer_of(run) == expected and len(run.history) == 1


def test_a_sweep_over_networks_gives_all_one_optimiser(toy, tmp_path):
    done = fnrobust.sweep(
        grid={"model": ["small-cnn", "wrn_10_1"]}, data=toy, out=tmp_path, **SHORT
    )
    assert {optimizer_of(run) for run in done.values()} == {"adamw"}


def test_a_recipes_optimiser_takes_its_options_with_it():
    assert config.load("cifar10-quick").optimizer.options
    assert not config.load("cifar10-quick", {"optimizer.name": "mine.py:make"}).optimizer.options
