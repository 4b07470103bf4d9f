"""The simulated device must notice what a real one would, so faults are planted for it."""

import copy
import threading

import pytest
import tiny
import torch
from torch import nn

from fnrobust import attacks, optim, training, tree

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("simulated")]

WAITS = {
    "item": lambda x: x * (x.sum().item() < 1e9),
    "branch": lambda x: x if x.isfinite().all() else -x,
    "tolist": lambda x: x * len(x.flatten()[:1].tolist()),
    "nonzero": lambda x: x + 0 * x.nonzero().sum(),
    "mask": lambda x: x + 0 * x[x > 0].sum(),
    "cpu index": lambda x: x[torch.arange(len(x))],
    "download": lambda x: x.cpu().to(x.device, non_blocking=True),
    "upload": lambda x: x * torch.tensor([1.0], device=x.device),
    "tensor as a fill value": lambda x: x.masked_fill(x > 1e9, x.detach().sum()),
    "eigh": lambda x: x + 0 * torch.linalg.eigh(torch.eye(2, device=x.device))[0][0],
}
MIXED = {
    "cpu operand": lambda x: x * torch.ones(1),
    "cpu scalar in a stack": lambda x: x * torch.stack([x.sum(), torch.ones(())])[1],
    "cpu accumulator": lambda x: x + 0 * torch.zeros(()).add_(x.sum()),
    "cpu table": lambda x: x + torch.zeros(1)[torch.zeros(1, dtype=torch.int64, device=x.device)],
    "other device": lambda x: x * torch.ones(1, device="cuda:1"),
}


def step_with(fault, **execution):
    """A step whose attack passes its result through `fault`, once the first step is done."""
    pgd, planted = attacks.pgd(attacks.linf(0.1), steps=1), []

    def attack(score, x, key):
        return (planted[0] if planted else torch.clone)(pgd(score, x, key))

    method = training.Method(training.adversarial(attack), optim.sgd(0.1))
    trainer, state = tiny.start(method, device="cuda", options={"donate": True}, **execution)
    batch = tree.map(torch.Tensor.cuda, tiny.batch())
    if not execution:
        state, _ = trainer.step(state, batch)
    planted.append(fault)
    return lambda: trainer.step(state, batch)


def test_a_step_without_a_fault_does_not_wait_and_is_captured(simulated):
    step = step_with(lambda x: x * torch.tensor(1.0))  # A CPU scalar is allowed.
    with simulated.counting() as counts:
        step()
    assert counts["waits"] == 0 and counts["launches"] > 50
    with simulated.counting() as counts:
        step_with(torch.clone, cuda_graph=True)()
    assert counts["captures"] == counts["replays"] == 1


@pytest.mark.parametrize("fault", WAITS)
def test_a_planted_wait_is_counted_and_cannot_be_captured(simulated, fault):
    step = step_with(WAITS[fault])
    with simulated.counting() as counts:
        step()
    assert counts["waits"] == 1 and "fnrobust." in counts.explain("waits")
    with pytest.raises(RuntimeError, match=r"captur|synchroniz"):
        step_with(WAITS[fault], cuda_graph=True)()
    assert not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("fault", MIXED)
def test_a_planted_tensor_on_another_device_is_refused(fault):
    with pytest.raises(RuntimeError, match="same device"):
        step_with(MIXED[fault])()


def test_a_graph_computes_only_in_a_replay_and_holds_addresses_and_host_values():
    x, scale, graph = torch.ones(2, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) * scale
    assert x.tolist() == [1, 1] and y.isnan().all()
    x.fill_(4), scale.fill_(100)
    graph.replay()
    assert x.tolist() == [5, 5] and y.tolist() == [10, 10]
    del x
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_a_capture_leaves_running_statistics_alone_and_a_replay_draws_anew():
    net = nn.Sequential(nn.BatchNorm1d(50), nn.Dropout()).cuda()
    x, graph = torch.rand(4, 50, device="cuda"), torch.cuda.CUDAGraph()
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.no_grad(), torch.cuda.graph(graph):
        y = net(x)
    assert not net[0].running_mean.any()
    replayed = [(graph.replay(), y.clone())[1] for _ in range(2)]
    torch.cuda.set_rng_state(device)
    assert all(torch.equal(each, net(x)) for each in replayed) and not torch.equal(*replayed)
    assert torch.equal(host, torch.get_rng_state())


def test_a_list_of_mixed_layouts_leaves_the_fused_route(simulated):
    plain = [torch.ones(2, 2, 2, 2, device="cuda") for _ in range(5)]
    last = [t.contiguous(memory_format=torch.channels_last) for t in plain]
    for others, launches in ((plain, 1), (last, 5)):
        with simulated.counting() as counts:
            torch._foreach_add(plain, others)
        assert counts["launches"] == launches


def test_memory_runs_out_and_comes_back(simulated):
    with simulated.capacity(1000):
        held = torch.zeros(200, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            copy.deepcopy(held)
        assert held[::2].untyped_storage() is held.untyped_storage()
        del held
        assert torch.zeros(200, device="cuda").sum() == 0


def test_a_kernel_without_a_deterministic_form_is_refused():
    x = torch.ones(1, 1, 5, 5, device="cuda", requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            nn.functional.adaptive_avg_pool2d(x, 2).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_another_thread_may_wait_during_a_capture():
    x, seen = torch.ones(1, device="cuda"), []
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        other = threading.Thread(target=lambda: seen.append(x.item()))
        other.start()
        other.join()
    assert seen == [1]
