"""The benchmark for a GPU runs, at a size whose figures mean nothing."""

import importlib
import time
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu")


def test_the_table_has_a_row_for_each_baseline(gpu, capsys):
    gpu.main(["--tiny"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "×" in line]
    expected = "float32", "autocast", "torch.compile", "leaves 0", "leaves 0", "in turn"
    assert all(row[1].endswith(end) for row, end in zip(rows, expected, strict=True))
    assert all(float(row[2]) > 0 and float(row[3]) > 0 for row in rows)


def test_a_part_that_fails_or_overruns_loses_only_its_own_rows(gpu, monkeypatch):
    monkeypatch.setattr(gpu.gc, "collect", lambda: 0)
    parts = {"fails": lambda _: 1 / 0, "works": lambda _: ["row"], "slow": lambda _: time.sleep(60)}
    assert gpu.measure(parts, torch.device("cuda"), 1) == (["row"], ["fails", "slow"])
