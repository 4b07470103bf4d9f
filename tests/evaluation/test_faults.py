"""Running out of memory, and speed-ups that fail, change no result."""

import logging
import math

import pytest
import tiny
import torch
from linear import linear, truly_robust
from torch import nn

from fnrobust import RunError, attacks, tree
from fnrobust.evaluation import Stage, evaluate
from fnrobust.evaluation.search import setup as _setup
from fnrobust.evaluation.search.runner import _compiling, _packing
from fnrobust.speed import memory

THREAT = attacks.linf(0.03)
SUITE = [Stage("square", steps=10), attacks.fgsm(THREAT), Stage("apgd-t", steps=10, targets=4)]


def assert_same(found, expected):
    assert torch.equal(found.broken_by, expected.broken_by)
    torch.testing.assert_close(found.adversarial, expected.adversarial)
    assert found.warnings == expected.warnings


@pytest.mark.parametrize(
    ("share", "error"),
    [
        (0, torch.OutOfMemoryError("CUDA")),
        (0.5, RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        (0.99, MemoryError()),
    ],
    ids=["at once", "in a search", "later"],
)
def test_the_batch_is_halved_after_running_out_of_memory(tmp_path, caplog, share, error):
    (model, x, y), large, after = linear(), [], math.inf

    def cramped(z):
        large.extend([None] * (len(z) > 20))
        if len(z) > 20 and len(large) > after:
            raise type(error)(*error.args)
        return model(z)

    expected = evaluate(cramped, x, y, THREAT, SUITE)
    after = share * len(large)  # Memory runs out after this share of the large passes.
    large.clear()
    found = evaluate(cramped, x, y, THREAT, SUITE, state=tmp_path / "state")
    assert "Out of memory" in caplog.text
    assert_same(found, expected)
    assert_same(evaluate(model.forward, x, y, THREAT, SUITE, state=tmp_path / "state"), found)


def test_a_model_that_never_fits_is_an_error():
    def huge(z):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(RunError, match="Even one image"):
        evaluate(huge, *linear()[1:], THREAT)


def test_the_batch_follows_the_memory_that_a_pass_keeps(monkeypatch):
    def net(width):
        return nn.Sequential(nn.Flatten(), nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))

    monkeypatch.setattr(memory, "_CPU_BATCH_BYTES", 2**22)
    small, large = (memory.fitting_batch_size(net(n), torch.rand(2, 4)) for n in (8, 2**16))
    assert small == 256 and 2**22 / 4 < large * 4 * 2**16 <= 2**22


def broken(function, kind):
    def call(*arguments):
        raise RuntimeError("no kernel\n" + "frame\n" * 100 + "of a long trace")

    return call


def wrong(which):
    def compiled(function, kind):
        if (function is _compiling._call) != (which == "model"):
            return function
        flip = lambda t: 1 - t if t.is_floating_point() else t  # noqa: E731
        return lambda *arguments: tree.map(flip, function(*arguments))

    return compiled


@pytest.mark.parametrize("compiler", [broken, wrong("model"), wrong("update")])
def test_compiling_that_fails_is_dropped_unless_it_was_asked_for(monkeypatch, caplog, compiler):
    expected = evaluate(*linear(), THREAT, SUITE, compile=False)
    monkeypatch.setattr(_compiling, "_compiled", compiler)
    monkeypatch.setattr(_compiling, "_allow_any_size", lambda rows: None)
    monkeypatch.setattr(_setup, "_repays", lambda *_: True)
    monkeypatch.setattr(_setup, "cannot_compile", lambda device: None)
    monkeypatch.setattr("fnrobust.evaluation.engine.engine.cannot_compile", lambda device: None)
    assert_same(evaluate(*linear(), THREAT, SUITE), expected)
    assert caplog.text.count("Compiling failed") == 1 and "long trace" not in caplog.text
    with pytest.raises(RunError, match="Compiling failed"):
        evaluate(*linear(), THREAT, SUITE, compile=True)


def test_padding_adds_less_than_half():
    assert [_packing.padded_size(n) for n in (1, 2, 3, 5, 12, 13, 97)] == [1, 2, 3, 6, 12, 16, 128]
    assert all(n <= _packing.padded_size(n) < 1.5 * n for n in range(1, 600))


def test_a_model_may_set_cudnns_flags_and_the_callers_precision_survives():
    model, x, y = linear()

    def flagged(z):
        with torch.backends.cudnn.flags(enabled=False):
            return model(z)

    torch.set_float32_matmul_precision("medium")
    try:
        result = evaluate(flagged, x, y, THREAT, SUITE)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.03))


@pytest.mark.cuda
def test_no_pass_of_a_search_runs_beside_the_graphs_or_on_much_padding():
    module, x = tiny.module().eval(), tiny.batch(count=12).x
    y, passes = module(x).argmax(1), []
    module.cuda()

    def watched(z):
        passes.append((len(z), torch.cuda.is_current_stream_capturing()))
        return module(z)

    def count(steps):
        passes.clear()
        suite = [Stage("apgd-ce", steps=steps, restarts=1)]
        evaluate(watched, x.cuda(), y, attacks.linf(1e-6), suite, batch_size=512, compile=False)
        return len(passes)

    assert count(2) == count(40) and max(passes) == (12, True)


@pytest.mark.cuda
@pytest.mark.parametrize("fault", ["waits", "differs"])
def test_a_graph_that_fails_is_dropped_with_one_warning(caplog, fault):
    model, x, y = linear()
    expected = evaluate(model, x, y, THREAT, SUITE)
    model.cuda()

    def fickle(z):
        if not torch.cuda.is_current_stream_capturing():
            return model(z)
        return model(z) * z.sum().item() if fault == "waits" else -model(z)

    found = evaluate(fickle, x.cuda(), y, THREAT, SUITE, compile=False)
    assert torch.equal(found.broken_by, expected.broken_by)
    assert [r.levelno for r in caplog.records if "CUDA graphs" in r.message] == [logging.WARNING]


@pytest.mark.cuda
def test_the_batch_fits_the_card_and_one_that_does_not_is_halved(simulated, caplog):
    model, x, y = linear()
    expected = evaluate(model, x, y, THREAT, SUITE)
    model.cuda()

    def hungry(z):
        hidden = z.flatten(1).repeat(1, 128)
        for _ in range(8):  # As in a network, no one layer has most of the activations.
            hidden = hidden.sin()
        return model(z) + 1e-20 * hidden.sum(1, keepdim=True)

    with simulated.capacity(12 * 2**20):
        fitted = evaluate(hungry, x.cuda(), y, THREAT, SUITE, compile=False)
        assert "Out of memory" not in caplog.text
        halved = evaluate(hungry, x.cuda(), y, THREAT, SUITE, compile=False, batch_size=64)
        assert "Out of memory" in caplog.text
    assert torch.equal(fitted.broken_by, expected.broken_by)
    assert torch.equal(halved.broken_by, expected.broken_by)
