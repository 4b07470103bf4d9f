"""Code runs only when the user means it, and stored files cannot exhaust or command a machine."""

import json
import logging
import shutil
from dataclasses import replace

import channels
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fnrobust import InputError, models, runs
from fnrobust.plugins import call_factory, is_factory

TELLING = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\n" + channels.SOURCE
KEY = "fnrobust.checkpoint"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()[KEY])
    change(description)
    tensors = {name: t.clone() for name, t in load_file(path).items()}
    save_file(tensors, path, {KEY: json.dumps(description)})


def commands(run, out):
    return [
        ["info", run],
        ["evaluate", run, "--suite=clean"],
        ["evaluate", run / "last.safetensors", "--suite=clean"],
        ["evaluate", "small-cnn", "--weights", run / "last.safetensors", "--size=1"],
        ["export", run, "--out", out],
        ["compare", run, run, "--suite=clean"],
        ["train", "--resume", "--out", run],
        ["train", run / "config.toml", "--out", out / "again"],
    ]


@pytest.fixture
def made(train, tmp_path, monkeypatch):
    """A run in project/, made with project/net.py by a user who works there."""
    (project := tmp_path / "project").mkdir()
    (project / "net.py").write_text(TELLING)
    monkeypatch.chdir(project)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert train(out="project/run", model__name="net.py:make", train__epochs=1).status == 0
    (project / "ran").unlink()
    return project


@pytest.fixture
def theirs(made, tmp_path):
    """The same run as it arrives from someone else, with its file and a correct digest."""
    folder = shutil.copytree(made, tmp_path / "download")
    for name in ("best", "last"):
        rewrite(
            folder / "run" / f"{name}.safetensors",
            lambda d: d["spec"].update(name=f"{folder}/net.py:make"),
        )
    config = folder / "run" / "config.toml"
    config.write_text(config.read_text().replace(str(made), str(folder)))
    return folder


def test_someone_elses_code_runs_only_with_the_flag_or_by_name(cli, theirs, tmp_path):
    for command in commands(theirs / "run", tmp_path / "out"):
        assert cli(*command).status == 2 and not (theirs / "ran").exists(), command
    with pytest.raises(InputError, match="trust_code"):
        runs.load_checkpoint(theirs / "run" / "best.safetensors").module()
    for command in commands(theirs / "run", tmp_path / "out"):
        if "small-cnn" not in command and "train" not in command:
            assert "--trust-code" in cli(*command).err
            assert cli(*command, "--trust-code").status == 0 and (theirs / "ran").exists()
            (theirs / "ran").unlink()
    assert cli("info", theirs / "run", "--model", theirs / "net.py:make").status == 0
    assert cli("info", theirs / "run").status == 2  # Neither lasts beyond its command.
    again = ["train", theirs / "run" / "config.toml", "--out", tmp_path / "again"]
    assert cli(*again, "--trust-code").status == 0


@pytest.mark.parametrize(
    "name", ["net.py:make", "run/../net.py:make", "/proc/self/cwd/net.py:make", "net:make"]
)
def test_a_relative_path_or_a_module_is_no_way_in(cli, theirs, name, monkeypatch):
    rewrite(theirs / "run" / "best.safetensors", lambda d: d["spec"].update(name=name))
    monkeypatch.chdir(theirs)
    monkeypatch.syspath_prepend(theirs)
    assert "--trust-code" in cli("info", "run").err and not (theirs / "ran").exists()


def test_a_threat_model_or_other_options_need_trust_too(cli, made, tmp_path):
    (other := tmp_path / "threat.py").write_text(TELLING)
    threat = {"norm": f"{other}:make", "eps": 0.1}
    rewrite(made / "run" / "best.safetensors", lambda d: d["info"].update(threat=threat))
    assert "--trust-code" in cli("evaluate", "run").err
    assert cli("evaluate", "run", "--suite=pgd", "--norm=linf").status == 0
    assert not (tmp_path / "ran").exists()
    rewrite(made / "run" / "best.safetensors", lambda d: d["spec"].update(options={"a": 1}))
    assert "--trust-code" in cli("info", "run").err


def test_copying_a_checkpoint_approves_nothing(theirs, tmp_path):
    checkpoint = runs.load_checkpoint(theirs / "run" / "best.safetensors")
    runs.save_checkpoint(tmp_path / "copy.safetensors", replace(checkpoint, prefer_ema=False))
    with pytest.raises(InputError, match="trust_code"):
        runs.load_checkpoint(tmp_path / "copy.safetensors").module()


def test_ones_own_run_opens_anywhere_and_needs_the_flag_once_its_record_is_gone(
    cli, made, tmp_path, monkeypatch
):
    copy = shutil.copytree(made / "run", tmp_path / "copy")
    monkeypatch.chdir(copy)
    assert cli("info", copy).status == cli("info", made / "run").status == 0
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.chdir(made)
    (made / "ran").unlink()
    resume = ["train", "--resume", "--out", "run", "--epochs=2"]
    for command in (["info", "run"], resume):
        assert "--trust-code" in cli(*command).err and not (made / "ran").exists()
    assert cli(*resume, "--trust-code").status == 0
    assert cli("info", "run").status == 0  # Training has recorded the factory again.


def test_the_advice_for_a_changed_or_missing_file_works_in_every_command(cli, made, tmp_path):
    (made / "net.py").write_text(TELLING + "# A remark.\n")
    for command in (["compare", "run", "run", "--suite=clean"], ["info", "run"]):
        assert "as it is now, add --trust-code" in cli(*command).err
        followed = cli(*command, "--trust-code")
        assert followed.status == 0 and "differs" in followed.err
    (made / "net.py").rename(tmp_path / "kept.py")
    assert "Put net.py into the run's folder" in cli("compare", "run", "run").err
    (tmp_path / "kept.py").rename(made / "run" / "net.py")
    assert cli("compare", "run", "run", "--suite=clean", "--trust-code").status == 0


def test_factories_in_modules_take_options_and_files_keep_their_classes(tmp_path, monkeypatch):
    (package := tmp_path / "my_networks").mkdir()
    (package / "nets.py").write_text("import torch\nmake = lambda k=2: torch.nn.Linear(4, k)\n")
    monkeypatch.syspath_prepend(tmp_path)
    spec = models.ModelSpec("my_networks.nets:make", options={"k": 7})
    assert models.create_model(spec).out_features == 7
    (file := tmp_path / "a.py").write_text("class A: pass\n")
    assert type(call_factory(f"{file}:A")) is type(call_factory(f"{file}:A"))
    assert not any(map(is_factory, ["hf:owner", "hf-hub:timm/x", "linf:8/255", "s3://a/b"]))
    with pytest.raises(InputError, match=r"no file for the module my_networks\.other"):
        call_factory("my_networks.other:make")


@pytest.mark.parametrize(
    "claim",
    [
        {"classes": 4_000_000},
        {"classes": 90_000},
        {"channels": 4_000_000},
        {"name": "vit_gigantic_patch14_224", "size": [224, 224]},
        {"name": "test_vit", "options": {"depth": 10**4}},
        {"name": "test_resnet", "options": {"checkpoint_path": "weights.pt"}},
    ],
    ids=str,
)
def test_a_header_is_refused_before_it_takes_memory(cli, trained, tmp_path, claim):
    path = shutil.copy(trained / "best.safetensors", tmp_path / "c.safetensors")
    rewrite(path, lambda d: d["spec"].update(claim))
    sizes = []
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda _, __, parameter: sizes.append(parameter.numel())
    ):
        result = cli("info", path)
    assert result.status == 2 and sum(sizes) < 2e7, result.err


def test_control_characters_never_reach_the_terminal(cli, trained, toy, tmp_path, caplog):
    path = shutil.copy(trained / "best.safetensors", tmp_path / "c.safetensors")
    rewrite(path, lambda d: d.update(classes=["\x1b]0;title\x07", "\x9b2J", "\u202ex"]))
    results = [cli("info", path), cli("evaluate", path, "--data", toy)]
    rewrite(path, lambda d: d["info"]["data"].update(source="no/\x1b[2J"))
    results.append(cli("evaluate", path))
    for result in results:
        text = result.out + result.err
        assert r"\x1b" in text and not set(text) & set("\x1b\x07\x9b\u202e")
    logging.getLogger("fnrobust").warning("%s", "\x1b")
    assert caplog.records[-1].getMessage() == r"\x1b"


def test_a_truncated_best_checkpoint_is_named_with_advice_that_works(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "best.safetensors").write_bytes((trained / "best.safetensors").read_bytes()[:-9])
    for command in ("evaluate", "export", "info"):
        result = cli(command, run)
        assert result.status == 2 and "best.safetensors is truncated" in result.err
        assert f"{run}/last.safetensors is whole" in result.err
    assert cli("evaluate", run / "last.safetensors", "--suite=clean").status == 0
