"""Steps on two processes, against one process or plain PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import oddities
import one_step
import pytest
import tiny
import torch
from remembering import SIZES, batches, kept, net, prior_guided, prior_guided_by_torch
from tiny import assert_close, start

from fnrobust import attacks, bounds, optim, parallel, training, tree
from fnrobust.training import Method


def share(batch, world):
    return tree.map(lambda t: t.chunk(world.size)[world.rank].to(world.device), batch)


def each_process_remembers_the_examples_of_all(world):
    options = {"sizes": SIZES, "world": world, "donate": True}
    method, graph = Method(prior_guided(), optim.sgd(0.3)), world.device.type == "cuda"
    trainer, state = start(
        method, net(), None, world.device, options, accumulate=2, cuda_graph=graph
    )
    for batch in batches():
        state, _ = trainer.step(state, share(batch, world))
    assert_close(kept(state), prior_guided_by_torch(), 2e-3 if graph else 1e-5)


def the_one_step_methods_take_their_norms_over_all_processes(world):
    options, graph = {"sizes": SIZES, "world": world, "donate": True}, world.device.type == "cuda"
    for name in one_step.METHODS:
        how = one_step.method(name, world), net(), {"eps": one_step.EPS}, world.device, options
        trainer, state = start(*how, cuda_graph=graph)
        for batch in batches():
            state, _ = trainer.step(state, share(batch, world))
        wanted = one_step.by_torch(name)
        if graph:
            assert_close(state.params, wanted[0], 5e-3)
        else:
            assert_close(one_step.found(state), wanted)


def recomputed_blocks_keep_their_synchronised_statistics(world):
    trainer, state = start(net=oddities.Plain())
    expected = trainer.step(state, tiny.batch())
    for kind in (oddities.Checkpointed, oddities.Reentrant):
        trainer, state = start(net=kind(), options={"world": world}, batch_norm="sync")
        assert_close(trainer.step(state, share(tiny.batch(), world)), expected)


def intervals_take_the_synchronised_statistics(world):
    module, batch = tiny.module(), tiny.batch()
    objective = training.ibp(bounds.trace(module, batch.x), attacks.linf(0.05), l1=1e-3)
    method = Method(objective, optim.sgd(0.1))
    trainer, state = start(method, module)
    expected = trainer.step(state, batch)
    trainer, state = start(method, module, options={"world": world}, batch_norm="sync")
    assert_close(trainer.step(state, share(batch, world)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_processes(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    workers = []
    for rank in range(2):
        env = {
            "WORLD_SIZE": "2",
            "LOCAL_RANK": str(rank),
            "FNROBUST_STORE": f"{(tmp_path / 'store').as_uri()}?rank={rank}&world_size=2",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(paths),
        }
        workers.append(subprocess.Popen([sys.executable, __file__, device], env=os.environ | env))
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    with parallel.join(sys.argv[1], timeout=120) as joined:
        each_process_remembers_the_examples_of_all(joined)
        the_one_step_methods_take_their_norms_over_all_processes(joined)
        if joined.device.type == "cpu":
            recomputed_blocks_keep_their_synchronised_statistics(joined)
            intervals_take_the_synchronised_statistics(joined)
