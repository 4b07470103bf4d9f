"""There is one set of defaults, and what was stored under earlier ones keeps its meaning."""

import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import toys
from torch import nn

import fnrobust
from fnrobust import attacks, config, random, runs

STORED = Path(__file__).parents[1] / "fixtures"
SHORT = {"epochs": 1, "batch_size": 16, "quiet": True}


def options_of(run):
    sections = tomllib.loads(Path(run, "config.toml").read_text("utf-8"))
    del sections["format_version"]
    return {f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()}


def method_of(options):
    keys = ("optimizer.name", "optimizer.weight_decay", "objective.smoothing", "attack.smoothed")
    return [options.get(key) for key in keys]


def settled(toy, source=None, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return config.build(config.load(source, {"data.source": str(toy), **overrides})).record.options


def test_a_setting_changes_only_itself(toy, tmp_path):
    def trained(name, **given):
        return options_of(fnrobust.train(data=toy, out=tmp_path / name, **SHORT, **given))

    bare = trained("bare")
    assert method_of(bare) == ["muon", 1.0, 0.5, True]
    assert trained("apgd", attack="apgd") == bare
    toys.assert_same_run(tmp_path / "bare", tmp_path / "apgd")
    assert trained("rate", set={"optimizer.lr": 0.01}) == bare | {"optimizer.lr": 0.01}
    linear = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    assert method_of(trained("module", model=linear)) == method_of(bare)


def test_files_and_python_have_the_same_defaults(toy, tmp_path):
    (file := tmp_path / "c.toml").write_text("[schedule]\nwarmup = 0.1")
    assert config.load("starter") == config.load()
    for options in (settled(toy, file), settled(toy, model__name="wrn_10_1")):
        assert method_of(options) == ["muon", 1.0, 0.5, True]


def test_a_decay_that_is_added_to_the_gradient_or_acts_on_trained_weights_is_small(toy, trained):
    assert settled(toy, optimizer__name="sgd")["optimizer.weight_decay"] == 5e-4
    tuned = settled(toy, model__weights=trained / "last.safetensors")
    assert tuned["optimizer.weight_decay"] == 0.1


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon", "torch/adamw"])
def test_no_decay_means_none_also_where_the_optimiser_has_a_default(toy, name):
    given = {"data.source": toy, "optimizer.name": name, "optimizer.weight_decay": 0}
    built = config.build(config.load(None, given))
    settings = {k: v(0) if callable(v) else v for k, v in built.settings.items()} | {"lr": 0.1}
    optimizer = built.method(**settings).optimizer
    params = {key: p.detach() for key, p in built.module.named_parameters()}
    zeros = {key: torch.zeros_like(p) for key, p in params.items()}
    updates, _ = optimizer.update(zeros, optimizer.init(params), params)
    assert not any(update.any() for update in updates.values())


def test_smoothing_may_be_turned_off_where_it_is_idle_but_not_on(toy):
    config.load(None, {"objective.smoothing": 0, "attack.smoothed": False})
    config.load(None, {"objective.name": "mart", "objective.smoothing": 0})
    with pytest.raises(fnrobust.InputError, match="would have no effect"):
        config.load(None, {"objective.name": "mart", "objective.smoothing": 0.1})


def test_an_attack_on_the_margin_is_not_given_smoothed_labels(train):
    assert train(attack__loss="margin", train__epochs=1).status == 0


@pytest.mark.parametrize("name", sorted(set(config.recipes()) - {"starter"}))
def test_no_recipe_leaves_its_method_to_the_defaults(name, tmp_path):
    """So it means what it did under the former ones."""
    text = config.recipe(name).replace("format_version = 2", "format_version = 1")
    (file := tmp_path / "former.toml").write_text(text, "utf-8")
    now, former = (tomllib.loads(config.to_toml(config.load(each))) for each in (name, file))
    assert all(now[part] == former[part] for part in ("attack", "objective", "optimizer"))


def test_a_file_of_the_first_format_keeps_its_defaults(toy, tmp_path):
    (file := tmp_path / "c.toml").write_text("format_version = 1\n[validation]\nstep_size = 0.01")
    options = settled(toy, file)
    assert method_of(options) == ["adamw", 0.01, 0.0, None]
    assert [options[f"validation.{k}"] for k in ("attack", "steps", "targets")] == ["pgd", 10, 0]
    assert not options["data.guess"]


def test_a_stored_run_resumes_as_it_was_made_under_its_first_command_again_and_again(
    tmp_path, monkeypatch
):
    run = shutil.copytree(STORED / "v1" / "run", tmp_path / "run")
    before = options_of(run)
    keys = ("data.size", "data.limit", "data.val_size", "train.epochs", "train.batch_size")
    given = {key: before[key] for key in (*keys, "threat.eps", "perturbation.name")}
    command = {"out": run, "resume_if_exists": True, "quiet": True, "set": given}
    (file := tmp_path / "empty.toml").touch()
    with toys.interrupted_at(monkeypatch, 1), pytest.raises(runs.Interrupted):
        fnrobust.train(file, **command)
    fnrobust.train(file, **command)
    assert method_of(options_of(run)) == method_of(before) == ["adamw", 0.01, 0.0, None]
    assert options_of(run)["validation.attack"] == "pgd"


def test_a_stored_run_keeps_the_zoom_that_its_size_once_implied(tmp_path, monkeypatch):
    photos, run = toys.write_folders(tmp_path / "photos", side=80), tmp_path / "run"
    (file := tmp_path / "c.toml").write_text("[data]\nsize = 8")
    then = {"data.guess": True, "data.crop_fraction": 0.875}
    with toys.interrupted_at(monkeypatch, 1), pytest.raises(runs.Interrupted):
        fnrobust.train(file, data=photos, out=run, set=then, **SHORT)
    fnrobust.train(file, data=photos, out=run, resume=True, **SHORT)
    assert options_of(run)["data.crop_fraction"] == 0.875


def test_a_sweep_from_a_file_of_the_first_format_resumes_with_its_defaults(
    toy, tmp_path, monkeypatch
):
    (file := tmp_path / "c.toml").write_text("format_version = 1\n[validation]\nevery = 0")
    with toys.interrupted_at(monkeypatch, 1), pytest.raises(runs.Interrupted):
        fnrobust.sweep(file, grid={"seed": [0]}, data=toy, out=tmp_path / "sweep", **SHORT)
    done = fnrobust.sweep(resume=True, out=tmp_path / "sweep", quiet=True)
    assert options_of(done["seed=0"])["optimizer.name"] == "adamw"


def test_a_recipes_optimiser_takes_its_options_with_it():
    assert config.load("cifar10-quick").optimizer.options
    assert not config.load("cifar10-quick", {"optimizer.name": "mine.py:make"}).optimizer.options


def test_wongs_mnist_attack_takes_its_gradient_outside_the_box_and_ends_inside(toy):
    built = config.build(config.load("mnist-fast-fgsm", {"data.source": str(toy)}))
    assert built.record.options["attack.options"] == {"clip_start": False}
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in built.module.modules())
    assert built.settings["step_size"] == 0.375
    seen, x = [], torch.zeros(8, 1, 4, 4)

    def score(z):
        seen.append(z.detach())
        return z.flatten(1).sum(1)

    attack = attacks.fgsm(attacks.linf(0.3), step_size=0.375, clip_start=False)
    z = attack(score, x, random.key(0))
    assert seen[0].min() < -0.25
    torch.testing.assert_close(z, (seen[0] + 0.375).clamp(0, 0.3))
