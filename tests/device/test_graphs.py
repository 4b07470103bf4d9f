"""Graphs give their memory back, and neither a failed capture nor a lost process leaves a hang."""

import gc
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import tiny
import torch
import torch.distributed as dist
import toys
from torch import nn

from fnrobust import RunError, attacks, data, evaluation, optim, parallel, runs, training, tree
from fnrobust.parallel import World

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("simulated")]

GPU = World(device=torch.device("cuda", 0))
PLAIN = training.Method(training.standard(), optim.sgd(0.05), ema=optim.ema(0.9))
SOURCE = data.arrays(*toys.images(16), classes=list("abcde"))


@pytest.fixture(autouse=True)
def _no_collector():
    """It runs at no set time, and a full device does not start it."""
    gc.collect(0)
    gc.disable()
    yield
    gc.enable()


@contextmanager
def leaving_no_graph(simulated):
    graphs, pooled = set(simulated.live_graphs), in_pools()
    with simulated.counting() as counts:
        yield
    assert counts["captures"] and set(simulated.live_graphs) == graphs and in_pools() == pooled


def in_pools():
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(first=torch.clone):
    """For images of any size."""
    layers = nn.Conv2d(3, 5, 1), nn.Dropout(0.1), Through(lambda x: x.mean((2, 3)))
    return nn.Sequential(Through(first), *layers)


def fit(out, **changes):
    usual = {"module": network(), "method": PLAIN, "loader": data.Loader(SOURCE, 8), "epochs": 1}
    usual["execution"] = training.Execution(cuda_graph=True)
    return runs.fit(runs.Experiment(**usual | changes), out, world=GPU, progress=False)


def graphed(net=None, world=None, **execution):
    options = {"donate": True, "world": world}
    net = net or network()
    return tiny.start(PLAIN, net, device="cuda", options=options, cuda_graph=True, **execution)


def batch(count=8):
    return tree.map(torch.Tensor.cuda, tiny.batch(count=count))


def raising(error):
    def throw(*arguments):
        raise error

    return throw


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RunError])
def test_a_run_leaves_no_graph_however_it_ends(simulated, tmp_path, error):
    hook = raising(error("stop")) if error else None
    with leaving_no_graph(simulated), pytest.raises(error) if error else nullcontext() as _kept:
        fit(tmp_path, after_epoch=hook)


def test_a_finished_run_leaves_nothing_on_the_device(tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 500), nn.Linear(500, 5))
    before = torch.cuda.memory_allocated()
    fit(tmp_path, module=module)
    assert torch.cuda.memory_allocated() - before < 5000  # A few small constants are cached.


def evaluate(model, count=12, **options):
    x = tiny.batch(count=count).x
    module = tiny.module().eval()
    y, suite = module(x).argmax(1), [evaluation.Stage("apgd-ce", steps=6, restarts=1)]
    model = nn.Sequential(Through(model), module).eval().cuda()
    threat = attacks.linf(0.01)
    return evaluation.evaluate(model, x.cuda(), y, threat, suite, compile=False, **options)


def test_an_interrupted_evaluation_leaves_no_graph(simulated):
    before = len(simulated.live_graphs)

    def interrupted(x):
        if len(simulated.live_graphs) > before:
            raise KeyboardInterrupt
        return x

    with leaving_no_graph(simulated), pytest.raises(KeyboardInterrupt) as _kept:
        evaluate(interrupted)


def test_a_ramp_keeps_one_graph_and_all_runs_one_stream(simulated, tmp_path):
    before, graphs, streams = len(simulated.live_graphs), {}, set()

    def watched(x):
        if len(x) == 8:  # A training batch.
            graphs[x.shape[-1]] = max(
                graphs.get(x.shape[-1], 0), len(simulated.live_graphs) - before
            )
        if torch.cuda.is_current_stream_capturing():
            streams.add(torch.cuda.current_stream())
        return x

    ramp = data.Augment(size=64, min_size=32, ramp_epochs=(0, 1))
    fit(
        tmp_path / "ramp",
        module=network(watched),
        loader=data.Loader(SOURCE, 8, augment=ramp),
        epochs=2,
    )
    fit(tmp_path / "next", module=network(watched))
    assert graphs[32] == graphs[64] == 0 and len(streams) == 1


def test_shapes_that_alternate_are_captured_once_more_and_share_their_memory(simulated):
    net, others, pooled = tiny.module(), in_pools(), []
    (trainer, state), (eager, expected) = graphed(net), tiny.start(PLAIN, net, device="cuda")
    with simulated.counting() as counts:
        for count in (8, 4, 8, 4, 8):
            state, _ = trainer.step(state, batch(count))
            expected, _ = eager.step(expected, batch(count))
            pooled.append(in_pools() - others)
    assert counts["captures"] == 3 and pooled[1] < pooled[0] and pooled[-1] < sum(pooled[:2])
    tiny.assert_close(state, expected)


def test_a_wait_is_found_before_the_capture_and_the_state_is_kept(simulated):
    """BEiT's relative positions are looked up like this, with an index on the CPU."""
    trainer, state = graphed(network(lambda x: x[torch.arange(len(x))]))
    before = tree.map(torch.clone, state)
    with simulated.counting() as counts, pytest.raises(RuntimeError, match="synchronizing"):
        trainer.step(state, batch())
    assert counts["captures"] == 0 and torch.cuda.get_sync_debug_mode() == 0
    tiny.assert_close(state, before, 0)


def test_looking_for_waits_warns_of_nothing():
    with warnings.catch_warnings(action="error"):
        trainer, state = graphed()
        trainer.step(state, batch())


def synchronizes(x):
    """A wait that only a capture notices."""
    y = x * 1
    torch.cuda.synchronize()
    return y


@pytest.mark.parametrize("work", ["training", "evaluation"])
def test_work_goes_on_after_a_capture_that_fails(simulated, tmp_path, caplog, work):
    with leaving_no_graph(simulated):
        if work == "training":
            fit(tmp_path, module=network(synchronizes), automatic=["cuda_graph"])
        else:
            evaluate(synchronizes)
    (warning,) = [r.message for r in caplog.records if "CUDA graph" in r.message]
    assert "(synchronize)" in warning
    assert torch.cuda.current_stream() is torch.cuda.default_stream()
    assert torch.rand(1, device="cuda") < 1


def test_the_batch_is_halved_when_cudnn_cannot_allocate(simulated, caplog):
    expected = evaluate(torch.clone, 24, batch_size=24)
    with simulated.cudnn_capacity(tiny.batch(count=16).x.nbytes):
        found = evaluate(torch.clone, 24, batch_size=24)
    assert "12 images at a time" in caplog.text
    assert torch.equal(found.broken_by, expected.broken_by)


@pytest.fixture
def join(monkeypatch, tmp_path):
    """`parallel.join` as one of two processes, in a group that has only this one."""
    start = dist.init_process_group
    monkeypatch.setattr(
        dist, "init_process_group", lambda *args, **more: start(*args, **more | {"world_size": 1})
    )
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("FNROBUST_STORE", f"{(tmp_path / 'store').as_uri()}?rank=0&world_size=1")
    return partial(parallel.join, "cuda")


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RunError])
def test_nccl_can_shut_down_on_every_way_out(simulated, join, error):
    ending = pytest.raises(error) if error else nullcontext()
    with leaving_no_graph(simulated), ending, join() as world:
        trainer, state = graphed(world=world)
        trainer.step(state, batch())
        if error:
            raise error("stop")
    assert not dist.is_initialized()


@pytest.mark.parametrize("ema_on_cpu", [True, False])
def test_a_captured_step_with_a_silent_peer_ends_in_the_timeout(simulated, join, ema_on_cpu):
    with pytest.raises(RunError, match="was silent for 7 s"), join(timeout=7) as world:
        trainer, state = graphed(world=world, ema_on_cpu=ema_on_cpu)
        state, _ = trainer.step(state, batch())
        same = batch()
        with simulated.silent_peer():
            _, metrics = trainer.step(state, same)
            metrics["loss"].item()
