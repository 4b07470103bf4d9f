"""Toy data, and ways to run the command line on it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

CLASSES = ["<b>x</b>", "café", "[red]z"]
FNROBUST = [sys.executable, "-m", "fnrobust.cli"]


def images(count, seed=0, side=8):
    """Noise in which the channel of the label is brighter, by a little or a lot."""
    generator, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = generator.integers(0, 160, (count, side, side, 3))
    pixels[np.arange(count), :, :, labels] += generator.integers(5, 95, (count, 1, 1))
    return pixels.astype(np.uint8), labels


def write_folders(root, count=24, seed=0, side=8, names=("ant", "bee", "cat")):
    for i, (pixels, label) in enumerate(zip(*images(count, seed, side), strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / names[label] / f"{i:03}.png")
    return root


def flags(source, out, **settings):
    """Arguments of a short run. `train__epochs=3` stands for `--set train.epochs=3`."""
    usual = {"train__epochs": 2, "train__batch_size": 16, "execution__device": "cpu"}
    usual["validation__closing_images"] = 0
    pairs = {"data__source": source, **usual, **settings}.items()
    return [f"--out={out}", *[f"--set={k.replace('__', '.')}={v}" for k, v in pairs]]


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text("utf-8").splitlines()]


def assert_same_run(a, b, tolerance=0.0):
    """The same final state and checkpoints, and the same figures in each epoch."""
    for name in ("state", "last", "best"):
        first, second = (load_file(run / f"{name}.safetensors") for run in (a, b))
        torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)
    for first, second in zip(rows(a), rows(b), strict=True):
        assert first["epoch"] == second["epoch"]
        assert abs(first["train_loss"] - second["train_loss"]) <= tolerance


@contextmanager
def started(*args, **environment):
    """A process, which is ended on the way out if it still runs."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*map(str, args)], env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def run(*args, status=0, **environment):
    with started(*args, **environment) as process:
        output = process.communicate(timeout=900)[0]
    assert process.returncode == status, output
    return output


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


def epochs_done(run):
    return len(rows(run)) if (run / "metrics.jsonl").exists() else 0


@contextmanager
def interrupted_at(monkeypatch, step, number=2):
    """Send this process a signal as a run takes its `step`-th step."""
    from fnrobust.runs.loop.stepper import MetricSums

    add, calls = MetricSums.add, []

    def counted(self, metrics):
        calls.append(None)
        if len(calls) == step:
            os.kill(os.getpid(), number)
        add(self, metrics)

    with monkeypatch.context() as patch:
        patch.setattr(MetricSums, "add", counted)
        yield
