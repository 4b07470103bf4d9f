import json

import pytest
import torch
import toys

import fnrobust
from fnrobust import attacks, optim
from fnrobust.commands.doctor import _checks, _diagnosis, _workload
from fnrobust.commands.doctor._checks import CHECKS
from fnrobust.speed import quick

ON_A_CPU = [
    "compilers",
    "eager step",
    "tuned convolution",
    "compiled step",
    "two processes",
    "attack",
]


@pytest.fixture
def only(monkeypatch):
    """Leave the doctor just these checks, and one step to time in each round."""
    monkeypatch.setattr(_workload, "_ROUND_SECONDS", 0)
    return lambda *names: monkeypatch.setattr(
        _diagnosis, "CHECKS", {name: CHECKS[name] for name in CHECKS if name in names}
    )


def assert_fails(name, cause, remedy, device="cpu"):
    diagnosis = fnrobust.doctor(device=device)
    (check,) = [check for check in diagnosis.checks if not check.ok]
    assert check.name == name and cause in check.detail and remedy in check.remedy
    assert not diagnosis.ok and check.remedy in str(diagnosis) and "Traceback" in check.traceback
    return diagnosis


def spoil(monkeypatch, option):
    """Give a step with this option of execution twice the rate."""
    start = _workload.Steps.__init__

    def spoiled(self, module, world, **execution):
        with monkeypatch.context() as patch:
            if execution.get(option):
                patch.setattr(_workload, "_RATE", 2 * _workload._RATE)
            start(self, module, world, **execution)

    monkeypatch.setattr(_workload.Steps, "__init__", spoiled)


def test_the_command_prints_and_saves_what_passed_and_what_was_skipped(cli, only, tmp_path):
    only("eager step", "attack", "captured step")
    before = torch.get_rng_state()
    with torch.inference_mode():
        result = cli("doctor", "--device=cpu", "--json", tmp_path / "new" / "d.json")
    saved = json.loads((tmp_path / "new" / "d.json").read_text())
    assert result.status == 0 and "2 of 2 checks passed" in result.out
    assert [(c["name"], c["ok"]) for c in saved["checks"]] == [
        ("eager step", True),
        ("attack", True),
    ]
    assert saved["skipped"] == {"captured step": "It is only for a GPU."}
    assert saved["machine"]["versions"]["torch"] in torch.__version__
    assert saved["format_version"] == 1 and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("flags", [["--device=tpu"], ["--json=."]])
def test_a_mistake_is_refused_before_any_check(cli, flags):
    result = cli("doctor", *flags)
    assert result.status == 2 and not result.out


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_rest_goes_on(cli, only, monkeypatch, tmp_path, compiler):
    only("compilers", "compiled step", "eager step")
    monkeypatch.setenv("CXX", compiler)
    result = cli("doctor", "--device=cpu", "--json", tmp_path / "d.json")
    saved = json.loads((tmp_path / "d.json").read_text())
    assert result.status == 1 and "apt-get install g++ python3-dev" in result.out
    assert [c["ok"] for c in saved["checks"]] == [False, True] and not saved["ok"]
    assert "compilers" in saved["skipped"]["compiled step"] and "Traceback" not in result.out


def test_a_wrong_eager_step_fails(only, monkeypatch):
    only("eager step", "two processes")
    sgd = optim.sgd
    monkeypatch.setattr(optim, "sgd", lambda rate, momentum: sgd(rate, momentum=0.89))
    assert "two processes" in assert_fails("eager step", "is off by", "--device cpu").skipped


def test_a_step_that_does_not_attack_fails(only, monkeypatch):
    only("eager step")
    monkeypatch.setattr(attacks.L2, "ascend", lambda self, grad: 1e-3 * grad)
    assert_fails("eager step", "is off by", "--device cpu")


def test_an_attack_that_goes_the_wrong_way_fails(only, monkeypatch):
    only("attack")
    monkeypatch.setattr(attacks.Linf, "ascend", lambda self, grad: -grad.sign())
    assert_fails("attack", "wrong verdict", "Trust no robust accuracy")


def test_a_compiled_step_fails_if_it_differs_or_does_not_build(only, monkeypatch):
    only("compiled step")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert fnrobust.doctor(device="cpu").checks[0].speedup > 0
    spoil(monkeypatch, "compile")
    assert_fails("compiled step", "is off by", "--no-compile")
    monkeypatch.setattr(torch, "compile", lambda function, **options: 1 / 0)
    assert_fails("compiled step", "division by zero", "--no-compile")


def test_a_tuned_convolution_fails_if_it_is_not_built_or_not_used(only, monkeypatch):
    only("tuned convolution")
    monkeypatch.setattr(quick, "describe", lambda: None)
    assert_fails("tuned convolution", "could not be built", "execution.tuned=false")
    monkeypatch.setattr(quick, "describe", lambda: "kernels")
    monkeypatch.setattr(_checks, "residual_network", _workload.small_network)
    assert_fails("tuned convolution", "disagrees", "execution.tuned=false")


def test_processes_that_do_not_exchange_gradients_fail(only, monkeypatch):
    only("two processes")
    alone = _workload.Steps(_workload.small_network(), fnrobust.parallel.World()).change
    monkeypatch.setattr(_checks, "spread", lambda *arguments: alone / 2)
    assert_fails("two processes", "is off by", "NCCL_DEBUG")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "option", "remedy"),
    [
        ("captured step", "cuda_graph", "execution.cuda_graph=false"),
        ("mixed precision", "precision", "execution.precision=float32"),
    ],
)
def test_a_gpus_speed_up_fails_if_it_differs(only, monkeypatch, name, option, remedy):
    only(name)
    spoil(monkeypatch, option)
    assert_fails(name, "is off by", remedy, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_check_passes(device, tmp_path):
    toys.run(*toys.FNROBUST, "doctor", "--device", device, "--json", tmp_path / "d.json")
    checks = json.loads((tmp_path / "d.json").read_text())["checks"]
    names = ON_A_CPU if device == "cpu" else [name for name in CHECKS if "tuned" not in name]
    assert [check["name"] for check in checks if check["ok"]] == names
    assert sum(bool(check["speedup"]) for check in checks) == (2 if device == "cpu" else 4)
