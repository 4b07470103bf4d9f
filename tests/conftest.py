import importlib
import logging
import os
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn

from fnrobust import config, data, runs
from fnrobust.cli import main
from fnrobust.parallel import World
from fnrobust.runs.validation.closing import has_closing_attack

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

# The models here are tiny, and threads of parallel workers would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


# Pytest would listen to this log, and the compiler is much slower when anyone does.
logging.getLogger("torch.__trace").disabled = True


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def simulated():
    """The simulator's counters and limits. Mark the test `cuda` too; see simulator/run."""
    if "SIMULATED_DRIVER" not in os.environ:
        pytest.skip("needs the simulated device")
    return importlib.import_module("simulator")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _without_closing():
    """The attack that ends a run takes far longer than a toy run, so tests ask for `closing`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fnrobust.runs.loop.active_run.has_closing_attack", lambda validation: False)
        yield


@pytest.fixture
def closing(monkeypatch):
    monkeypatch.setattr("fnrobust.runs.loop.active_run.has_closing_attack", has_closing_attack)


@pytest.fixture(scope="session")
def known():
    """Load one file of known answers by name; see known_answers/README.md."""
    return lambda name: load_file(Path(__file__).parent / "known_answers" / f"{name}.safetensors")


@pytest.fixture
def network(known):
    """The float64 network and batch on which the known answers were computed."""
    saved = known("network")
    layers = [nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(64, 12), nn.Tanh()]
    module = nn.Sequential(*layers, nn.Linear(12, 5)).double()
    module.load_state_dict({k[4:]: v for k, v in saved.items() if k.startswith("net.")})
    return SimpleNamespace(module=module, x=saved["x"], y=saved["y"], y_soft=saved["y_soft"])


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: `cli("train", ...)` has `status`, `out` and `err`."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep fnrobust's cache out of the home folder, and every tracker off the network."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    scratch = tmp_path_factory.mktemp("cache")
    os.environ.update(XDG_CACHE_HOME=str(scratch), HF_DATASETS_CACHE=str(scratch / "datasets"))
    os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(scratch), WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with train.npz and test.npz: three classes of 8×8 colour images."""
    folder = tmp_path_factory.mktemp("toy")
    for seed, (split, count) in enumerate([("train", 106), ("test", 24)]):
        images, labels = toys.images(count, seed)
        np.savez(folder / f"{split}.npz", images=images, labels=labels, classes=toys.CLASSES)
    return folder


@pytest.fixture
def train(cli, toy, tmp_path):
    """`fnrobust train` for 2 epochs of 6 steps on the toy data, into `tmp_path / out`."""

    def run(*args, out="run", **settings):
        result = cli("train", *toys.flags(toy, tmp_path / out, **settings), *args)
        result.path = tmp_path / out
        return result

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory, toy):
    """A finished run on the toy data. Do not change it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    with pytest.raises(SystemExit, match="0"):
        main(["train", *toys.flags(toy, out, train__epochs=4, optimizer__lr=0.01)])
    return out


@pytest.fixture(scope="session")
def fashion(tmp_path_factory):
    """A briefly trained robust model, with 100 test images."""
    settings = {"train.epochs": 1, "validation.every": 0, "execution.device": "cpu"}
    settings |= {"optimizer.name": "adamw", "optimizer.weight_decay": 0.01}
    settings |= {"objective.smoothing": 0}
    experiment, out = config.build(config.load(None, settings)), tmp_path_factory.mktemp("fashion")
    runs.fit(experiment, out, world=World(), progress=False)
    source = data.open_test("fashion-mnist-sample", limit=100)
    (batch,) = data.eval_batches(source, experiment.loader.preprocess, 100)
    module = runs.load_checkpoint(out / "last.safetensors").module(ema=False)
    return module, batch.x / 255, batch.y
