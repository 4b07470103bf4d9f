"""The methods that talk to other processes, against the same arithmetic in one."""

import os
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from fnrobust import optim, parallel, random, tree
from fnrobust.models import functional


class Aux(NamedTuple):
    buffers: dict
    metrics: dict


def problem(norm):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(12, 4))
    model = functional(module.double())

    def loss_fn(params, tap, batch):
        logits, buffers = model.apply(params, model.buffers, batch[0], train=True, tap=tap)
        loss = F.cross_entropy(logits, batch[1])
        return loss, Aux(buffers, {"loss": loss})

    return module, model, loss_fn, torch.rand(8, 2, 4, 4).double(), torch.randint(4, (8,))


def preconditioners_match_one_process(world):
    module, model, loss_fn, x, y = problem(nn.Identity())

    def run(make, options, world):
        share = x.chunk(world.size)[world.rank], y.chunk(world.size)[world.rank]
        _, _, grads, captures = optim.capture(lambda p, t: loss_fn(p, t, share), model.params)
        method = make(module, world=world, **options)
        state = method.refresh(method.init(grads), captures)
        return method.apply(world.mean(grads), state, captures)[0]

    running = {"running_average": True, "alpha": 0.5}
    for make, options in ((optim.kfac, {"pi": True}), (optim.ekfac, {}), (optim.ekfac, running)):
        assert_close(run(make, options, world), run(make, options, parallel.World()))


def parallel_mixture_matches_the_sequential_one(world):
    _, model, loss_fn, x, y = problem(nn.BatchNorm2d(3))
    halves, key = tuple(zip(x.chunk(2), y.chunk(2), strict=True)), random.key(0)

    def grad_fn(params, batch, local=False):
        _, aux, grads = tree.value_and_grad(lambda p: loss_fn(p, None, batch), params)
        return grads, aux

    def step(state, sigma):
        method = optim.mixed_rwp(sigma, eta=2.0, mix=0.3, world=world)
        return method.apply(grad_fn, model.params, state, halves[world.rank], key)

    sigma = torch.tensor(0.1)
    alone = optim.mixed_rwp(sigma, eta=2.0, mix=0.3)
    state = tree.map(lambda f: f + 1, alone.init(model.params))
    expected = alone.apply(grad_fn, model.params, state, halves, random.fold(key, 1))
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        assert_close(tree.named(run(state, sigma)), tree.named(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    workers = []
    for rank in range(2):
        store = f"{(tmp_path / 'store').as_uri()}?rank={rank}&world_size=2"
        env = {"WORLD_SIZE": "2", "FNROBUST_STORE": store, "GLOO_SOCKET_IFNAME": "lo"}
        workers.append(subprocess.Popen([sys.executable, __file__], env=os.environ | env))
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    with parallel.join("cpu", timeout=120) as joined:
        preconditioners_match_one_process(joined)
        parallel_mixture_matches_the_sequential_one(joined)
