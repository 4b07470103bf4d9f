"""What was stored still opens, and what the manual of version 0.1.0 showed still works.

fixtures/v1/manual/ has the code blocks of each of its pages, and its examples.
"""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import channels
import numpy as np
import pytest
import torch
import toys
import typer

import fnrobust
from fnrobust import config, data, runs
from fnrobust.cli import app

STORED = Path(__file__).with_name("fixtures") / "v1"
PAGES = sorted(STORED.glob("manual/*.txt"))
SWEEP = "--grid=seed=0,1 --epochs=2 --eps=0.05 --set=data.size=4 --set=data.limit=320"


def read(name):
    return json.loads((STORED / name).read_text("utf-8"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(x, comments=True)[1:] for x in lines if x.startswith("fnrobust ")]


def test_a_run_opens_and_resumes(cli, tmp_path):
    report, run = read("report.json"), tmp_path / "run"
    checkpoint = runs.load_checkpoint(STORED / "run" / "best.safetensors")
    source = data.open_test("fashion-mnist-sample", limit=report["n"])
    (batch,) = data.eval_batches(source, checkpoint.preprocess, report["n"])
    with torch.no_grad():
        predictions = checkpoint.module()(batch.x / 255).argmax(1).tolist()
    assert predictions == report["examples"]["clean_predictions"]
    compared = cli("compare", STORED / "report.json", STORED / "run", "--limit", report["n"])
    assert re.search(r"robust \+0.00 points", compared.out)

    shutil.copytree(STORED / "run", run)
    assert "Resuming" in cli("train", "--resume", "--out", run).out
    assert cli("train", STORED / "run" / "config.toml", "--out", tmp_path / "again").status == 0
    expected = json.loads((STORED / "finished.jsonl").read_text().splitlines()[-1])["train_loss"]
    for folder in (run, tmp_path / "again"):
        assert toys.rows(folder)[-1]["train_loss"] == pytest.approx(expected, rel=5e-3)


def test_a_run_with_a_closing_figure_opens(cli, tmp_path):
    run = shutil.copytree(STORED.with_name("v4") / "run", tmp_path / "run")
    closing = toys.rows(run)[-1]["closing"]
    assert f"{closing['robust_accuracy']:.1%} robust" in cli("train", "--resume", "--out", run).out
    checkpoint = runs.load_checkpoint(run / "best.safetensors")
    assert checkpoint.info["closing"] == closing
    assert checkpoint.uses_ema() == (closing["weights"] == "ema")


def test_a_run_for_proofs_and_its_report_open(cli, tmp_path):
    """They have version 4 of a run's state, and version 3 of checkpoints."""
    folder = shutil.copytree(STORED.with_name("v5"), tmp_path / "v5")
    then = fnrobust.Report.load(folder / "certified.json")
    assert (then.proved, then.broken, then.undecided) == (13, 1, 0)
    now = fnrobust.certify(folder / "run", limit=then.n, method="crown", quiet=True)
    assert now.examples.proved_by == then.examples.proved_by
    result = cli("train", "--resume", "--epochs=4", "--out", folder / "run")
    assert result.status == 0 and "Resuming" in result.out, result.err


def test_a_sweep_opens_and_an_interrupted_one_resumes(cli, tmp_path):
    (row,) = fnrobust.compare(STORED / "sweep", limit=50, suite="pgd", quiet=True).rows
    assert (row["name"], row["runs"]) == ("all", 2)
    folder = shutil.copytree(STORED / "interrupted-sweep", tmp_path / "sweep")
    result = cli("sweep", *SWEEP.split(), "--set=data.val_size=64", "--resume", "--out", folder)
    assert result.status == 0 and "Resuming" in result.out, result.err
    for name in ("seed=0", "seed=1"):
        found, expected = (toys.rows(each / name)[-1] for each in (folder, STORED / "sweep"))
        assert found["train_loss"] == pytest.approx(expected["train_loss"], rel=5e-3)


def test_the_second_versions_of_the_states_resume(cli, tmp_path):
    """They are of the same sweep and the same evaluation as the first versions."""
    folder = shutil.copytree(STORED.with_name("v2"), tmp_path / "v2")
    result = cli("sweep", "--resume", "--out", folder / "interrupted-sweep")
    assert result.status == 0 and "Resuming" in result.out, result.err
    run, expected = folder / "interrupted-sweep" / "seed=0", toys.rows(STORED / "sweep" / "seed=0")
    assert toys.rows(run)[-1]["train_loss"] == pytest.approx(expected[-1]["train_loss"], rel=5e-3)
    images = {"test": data.open_source("fashion-mnist-sample").limit(330)}
    stored = STORED.with_name("v2") / "interrupted-sweep" / "seed=0"
    assert "on 320 of these 330" in str(fnrobust.evaluate(stored, images, suite="clean").warnings)
    now = fnrobust.evaluate(
        STORED / "run", suite="apgd-ce", limit=16, state=folder / "state.sqlite"
    )
    then = fnrobust.Report.load(folder / "state-report.json")
    assert now.stages == then.stages
    assert all(now.examples[name] == values for name, values in then.examples.to_dict().items())


def test_an_evaluations_state_resumes_and_its_images_open(tmp_path):
    state, then = shutil.copy(STORED / "state.sqlite", tmp_path), read("state-report.json")
    now = fnrobust.evaluate(STORED / "run", suite="apgd-ce", limit=16, state=state, quiet=True)
    images = np.load(STORED / "adversarial.npz")["images"]
    # Only the journal can give the same time to the last digit.
    assert now.stages[0]["seconds"] == then["stages"][0]["seconds"]
    assert np.array_equal(now.x_adv, images) and now.robust_correct == then["robust_correct"]
    attacked = fnrobust.evaluate(STORED / "run", STORED / "adversarial.npz", suite="clean")
    assert attacked.clean_correct == then["robust_correct"]


def test_an_export_still_has_every_field(tmp_path):
    now = json.loads(fnrobust.export(STORED / "run", tmp_path).description.read_text("utf-8"))
    then = read("export/model.json")
    assert now.pop("preprocessing").items() >= then.pop("preprocessing").items() and now == then


def test_a_factorys_run_from_another_machine_opens_on_trust(cli):
    run = STORED / "factory" / "run"
    assert "--trust-code" in cli("info", run).err
    found = fnrobust.evaluate(
        run,
        {"test": data.open_source("fashion-mnist-sample", "val").limit(64)},
        suite="clean",
        checkpoint="last",
        ema=False,
        trust_code=True,
    )
    assert found.clean_accuracy == toys.rows(run)[-1]["val_accuracy"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manuals_python_runs_and_its_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})
    for text in blocks(page, "toml"):
        Path("c.toml").write_text(text)
        assert config.load("c.toml") != config.load()
    for name, *args in commands(page):
        given = typer.main.get_command(app).commands[name].make_context(name, args).params
        if name == "train" and given["recipe"] in config.recipes():
            config.load(given["recipe"], dict(each.split("=") for each in given["settings"] or ()))


@pytest.mark.slow
def test_the_manuals_commands_run_on_small_stand_ins(cli, trained, toy, tmp_path, monkeypatch):
    """All but those that need a published data set, a download or many devices."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "manual" / "examples", "examples")
    for name in ("pgd", "a", "b"):
        shutil.copytree(trained, f"runs/{name}")
        fnrobust.evaluate(trained, suite="pgd", json=f"{name}.json", quiet=True)
    Path("net.py").write_text(channels.SOURCE)
    torch.save(channels.model().state_dict(), "net.pt")
    shutil.copy(toy / "test.npz", ".")
    Path("study.toml").write_text(f"[data]\nsource = '{toy}'\n[train]\nepochs = 1\n")
    large = re.compile(r"imagenet|cifar10[ /-]|runs/cifar|--pretrained|--devices")
    small = [c for page in PAGES for c in commands(page) if not large.search(" ".join(c) + " ")]
    assert len(small) == 13
    for command in small:
        many_runs = command[:2] == ["compare", "runs/attacks"]  # The default suite would take long.
        result = cli(*command, *(["--suite=pgd"] if many_runs else []))
        assert result.status == 0, (command, result.err)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["arwp_apgd_ema", "own_attack_and_optimizer"])
def test_the_manuals_examples_run_and_learn(name):
    scope = runpy.run_path(str(STORED / "manual" / "examples" / f"{name}.py"))
    assert scope["loss"] < 1.5 if "loss" in scope else scope["result"].robust_accuracy > 0.45
