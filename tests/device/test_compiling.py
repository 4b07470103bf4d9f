import itertools
import sysconfig
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fnrobust.speed import compile as _compile
from fnrobust.speed.compile import cannot_compile
from fnrobust.speed.switches import ieee_float32, tf32_products

backends = torch.backends
SWITCHES = [
    backends.cuda.matmul,
    backends.mkldnn.matmul,
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.mkldnn.conv,
]
SETTINGS = {
    "untouched": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "old products": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "old convolutions": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "new products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "new convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "new cuda": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "new everything": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def readings():
    """What every switch says, or that it raises, as an old one does after a new one was set."""
    found = [switch.fp32_precision for switch in SWITCHES]
    for read in (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found


@pytest.fixture(params=SETTINGS)
def chosen(request):
    """The readings after a user's own choice of precision."""
    with ieee_float32(), backends.flags():
        backends.cudnn.allow_tf32 = True
        for switch in (backends.cudnn, *SWITCHES[:2]):
            switch.fp32_precision = "none"
        SETTINGS[request.param]()
        yield readings()


def test_the_users_choice_of_precision_comes_back_even_after_an_error(chosen):
    contexts = [ieee_float32, partial(tf32_products, True), partial(tf32_products, False)]
    for outer, inner in itertools.product(contexts, repeat=2):
        with pytest.raises(KeyError), outer(), inner():
            raise KeyError
        assert readings() == chosen


def test_ieee_float32_turns_every_switch_off_and_a_model_may_use_cudnns_flags(chosen):
    with ieee_float32():
        assert readings() == [*["ieee"] * 5, "highest", False, False]
        with backends.cudnn.flags(enabled=True):
            assert backends.cudnn.enabled
        assert backends.cudnn.allow_tf32 is False
    assert readings() == chosen


def test_tf32_is_allowed_on_a_gpu_alone(chosen):
    with tf32_products(True):
        assert readings()[:2] == ["tf32", "ieee"] and readings()[5:7] == ["high", True]


@pytest.mark.parametrize(
    ("lacking", "device", "named"),
    [
        (None, "cuda", None),
        ("g++", "cpu", "CXX"),
        ("Python.h", "cpu", "python3-dev"),
        ("Python.h", "cuda", "python3-dev"),
        ("triton", "cuda", "needs Triton"),
        ("triton", "cpu", None),
        ("gcc", "cuda", "Install gcc"),
        ("a new card", "cuda", "has 6.1"),
    ],
)
def test_each_tool_that_inductor_lacks_is_named(lacking, device, named, monkeypatch, tmp_path):
    card = SimpleNamespace(name="card", major=6 if lacking == "a new card" else 9, minor=1)
    (tmp_path / ("other.h" if lacking == "Python.h" else "Python.h")).touch()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "g++")
        patch.setenv("CC", "gcc")
        patch.setattr(_compile.shutil, "which", lambda name: name if name != lacking else None)
        patch.setattr(_compile.importlib.util, "find_spec", lambda name: name != lacking or None)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        for getter in ("get_path", "get_config_var"):
            patch.setattr(sysconfig, getter, lambda name: str(tmp_path))
        reason = cannot_compile(torch.device(device))
    assert reason is None if named is None else named in reason


@pytest.mark.slow
def test_inductor_keeps_the_factor_of_what_is_added_to_a_matrix_product():
    def momentum(a, b, previous):
        return torch.add(a @ b, previous, alpha=0.9), torch.add(previous, b @ a, alpha=-2)

    a, b, previous = torch.arange(48.0).view(3, 4, 4)
    expected = a @ b + 0.9 * previous, previous - 2 * b @ a
    torch.testing.assert_close(_compile.compiled(momentum)(a, b, previous), expected)
