"""A run leaves torch's global switches as its caller had set them."""

import pytest
import tiny
import torch
import toys

from fnrobust import data, optim, parallel, runs, training
from fnrobust.speed.switches import training_kernels


def switches():
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "products": torch.get_float32_matmul_precision(),
    }


@pytest.fixture
def warn_only():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield switches()
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_callers_determinism_holds_in_the_run_and_after_an_error(warn_only, deterministic):
    with pytest.raises(ZeroDivisionError), training_kernels(deterministic=deterministic):
        during = switches()
        raise ZeroDivisionError
    assert during["deterministic"] and not during["benchmark"]
    assert during["warn_only"] != deterministic and switches() == warn_only


@pytest.mark.cuda
def test_a_run_on_a_gpu_leaves_the_switches(warn_only, tmp_path):
    source = data.arrays(*toys.images(16), classes=list("abcde"))
    method = training.Method(training.standard(), optim.sgd(0.1))
    parts = {"module": tiny.module(), "method": method, "loader": data.Loader(source, 16)}
    runs.fit(runs.Experiment(**parts, epochs=1), tmp_path, progress=False)
    assert switches() == warn_only


@pytest.mark.cuda
def test_the_current_gpu_is_put_back():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with parallel.join("cuda:1"):
        assert torch.cuda.current_device() == 1
    assert torch.cuda.current_device() == 0
