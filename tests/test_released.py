"""What earlier releases wrote, and what their manuals showed, still works."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from fnrobust import data, runs

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("v*"))

pytestmark = pytest.mark.parametrize("stored", FIXTURES, ids=lambda path: path.name)


def test_what_was_stored_still_opens_and_resumes(cli, stored, tmp_path):
    report, run = json.loads((stored / "report.json").read_text("utf-8")), tmp_path / "run"
    checkpoint = runs.load_checkpoint(stored / "run" / "best.safetensors")
    source = data.open_test("fashion-mnist-sample", limit=report["n"])
    (batch,) = data.eval_batches(source, checkpoint.preprocess, report["n"])
    with torch.no_grad():
        assert (
            checkpoint.module()(batch.x / 255).argmax(1).tolist()
            == report["examples"]["clean_predictions"]
        )
    compared = cli("compare", stored / "report.json", stored / "run", "--limit", report["n"])
    assert re.search(r"robust \+0.00 points", compared.out)

    shutil.copytree(stored / "run", run)
    assert "Resuming" in cli("train", "--resume", "--out", run).out
    assert cli("train", stored / "run" / "config.toml", "--out", tmp_path / "again").status == 0
    expected = (stored / "finished.jsonl").read_text().splitlines()[-1]
    for folder in (run, tmp_path / "again"):
        last = (folder / "metrics.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["train_loss"] == pytest.approx(
            json.loads(expected)["train_loss"], rel=5e-3
        )
