"""Training, sweeping and evaluating on a GPU give what they give on the CPU."""

import json

import pytest
import torch
import toys
from safetensors.torch import load_file

pytestmark = pytest.mark.cuda

# Smooth, so that rounding stays small. ReLU and the sign of a gradient would magnify it.
MODEL = """
from torch import nn

def build():
    layers = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.Tanh()
    return nn.Sequential(nn.Sequential(*layers), nn.Flatten(), nn.Linear(64, 3))
"""
OPTIONS = {
    "eager": ({}, {"cuda_graph": "false"}),
    "augmented": ({"augment__pad": 1, "augment__mixup": 0.8, "ema__decay": 0.9}, {}),
    "trades-awp": ({"objective__name": "trades", "perturbation__name": "awp"}, {}),
    "kfac": ({"preconditioner__name": "kfac"}, {}),
    "accumulated": ({"execution__accumulate": 2}, {}),
    "recomputed": ({"ema__decay": 0.9}, {"recompute": "true", "ema_on_cpu": "true"}),
}


@pytest.fixture
def smooth(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    settings = {"model__name": f"{tmp_path / 'net.py'}:build", "train__epochs": 1}
    settings.update(threat__norm="l2", threat__eps=0.3, attack__name="pgd", attack__steps=2)
    return settings | {"optimizer__name": "sgd", "optimizer__lr": 0.05, "validation__steps": 2}


def on_gpu(**execution):
    execution = {"device": "cuda", "precision": "float32", "cuda_graph": "true", **execution}
    return {f"execution__{name}": value for name, value in execution.items()}


def assert_alike(a, b):
    """Within what TF32 changes."""
    first, second = (load_file(run / "last.safetensors") for run in (a, b))
    torch.testing.assert_close(first, second, rtol=0, atol=3e-3)
    for name, tolerance in ("train_loss", 3e-3), ("val_robust_accuracy", 0.11):
        assert abs(toys.rows(a)[-1][name] - toys.rows(b)[-1][name]) <= tolerance


@pytest.mark.parametrize("name", OPTIONS)
def test_a_run(train, smooth, name):
    shared, execution = OPTIONS[name]
    gpu = train(out="gpu", **smooth, **shared, **on_gpu(**execution))
    assert gpu.status == 0 and "cuda:0" in gpu.out and "graph" not in gpu.err, gpu.err
    assert_alike(gpu.path, train(**smooth, **shared).path)


def test_a_large_model_is_attacked_in_bfloat16_unasked(train, smooth, monkeypatch):
    monkeypatch.setattr("fnrobust.training._tuning._FEWEST_ON_A_GPU", 0)
    gpu = train(**(smooth | {"train__epochs": 2}), **on_gpu())
    assert gpu.status == 0 and "graph" not in gpu.err, gpu.err
    assert [row["attack_precision"] for row in toys.rows(gpu.path)] == ["bfloat16"] * 2


def test_a_run_moves_from_a_gpu_to_the_cpu(train, smooth, monkeypatch):
    with toys.interrupted_at(monkeypatch, 3):
        assert train(out="moved", **smooth, **on_gpu()).status == 130
    moved = train("--resume", out="moved", **smooth)
    assert moved.status == 0, moved.err
    assert_alike(moved.path, train(**smooth).path)


@pytest.mark.parametrize(
    "compile", ["--no-compile", pytest.param("--compile", marks=pytest.mark.slow)]
)
def test_a_sweep(cli, toy, smooth, tmp_path, compile):
    flags = toys.flags(toy, tmp_path / "gpu", **smooth, **on_gpu())
    result = cli("sweep", "--grid=seed=0,1", compile, *flags)
    assert result.status == 0 and "graph" not in result.err, result.err
    assert cli("train", "--seed=1", *toys.flags(toy, tmp_path / "cpu", **smooth)).status == 0
    assert_alike(tmp_path / "gpu" / "seed=1", tmp_path / "cpu")


@pytest.mark.parametrize(
    "flags",
    ["--suite=pgd --eps=0.1", "--suite=fast --norm=l2 --eps=1", "--suite=pgd --norm=l1 --eps=8"],
)
def test_an_evaluation(cli, trained, tmp_path, flags):
    reports = []
    for device in ("cpu", "cuda"):
        file = tmp_path / f"{device}.json"
        result = cli("evaluate", trained, *flags.split(), "--device", device, "--json", file)
        assert result.status == 0, result.err
        reports.append(json.loads(file.read_text("utf-8")))
    cpu, gpu = reports
    assert 0 < cpu["robust_correct"] < cpu["clean_correct"] == gpu["clean_correct"]
    assert abs(cpu["robust_correct"] - gpu["robust_correct"]) <= 1


@pytest.mark.slow
def test_two_gpus_capture_their_steps_and_agree_with_one_process(train, smooth, toy, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    flags = toys.flags(toy, tmp_path / "gpus", **smooth, **on_gpu(batch_norm="sync"))
    assert "Warning" not in toys.run(*toys.FNROBUST, "train", "--devices=2", *flags)
    assert_alike(tmp_path / "gpus", train(**smooth).path)
