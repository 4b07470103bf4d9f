import os
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest
import torch
from fnrobust.cli import main
from safetensors.torch import load_file
from torch import nn

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

# The models here are tiny, and threads of parallel workers would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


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
