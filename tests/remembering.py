"""An objective with every kind of state, and the same method in plain PyTorch."""

import tiny
import torch
import torch.nn.functional as F
from tiny import start
from torch import nn

from fnrobust import attacks, optim, tree
from fnrobust.training import Batch, Method, Objective, Sizes

EPS = 0.05
LINF = attacks.linf(EPS)
SIZES = Sizes(examples=12, classes=5, shape=(3, 8, 8), batch_size=8)
DATA = tiny.batch(count=12)
POSITIONS = torch.tensor(
    [[0, 1, 2, 3, 4, 5, 6, 7], [8, 9, 2, 11, 0, 2, 5, 9], [7, 2, 9, 3, 1, 0, 8, 5]]
)


def net(seed=0):
    return tiny.module(seed, dropout=0, norm=lambda channels: nn.GroupNorm(1, channels))


def batches():
    return [Batch(DATA.x[rows], DATA.y[rows]).at(rows) for rows in POSITIONS]


def trained(objective, donate=False, module=None, **execution):
    options = {"sizes": SIZES, "donate": donate}
    trainer, state = start(
        Method(objective, optim.sgd(0.3)), module or net(), options=options, **execution
    )
    for batch in batches():
        state, _ = trainer.step(state, batch)
    return state


def descend(module, loss):
    module.zero_grad()
    loss.backward()
    torch.optim.SGD(module.parameters(), 0.3).step()


def first_wins(table, rows, values):
    for row, value in reversed(list(zip(rows, values.detach(), strict=True))):
        table[row] = value


def prior_guided():
    """FGSM from each example's last perturbation, with a running mean of the logits in order."""

    def prepare(forward, batch, key):
        begin = (batch.x + batch.memory["delta"]).clamp(0, 1)
        score = attacks.ModelScore(forward, batch.y)
        grad = tree.value_and_grad(lambda z: (score(z), None), begin)[2]
        z = LINF.project(begin + EPS * grad.sign(), batch.x)
        return batch._replace(x_adv=z, memory={"delta": (z - batch.x) / 2, "begin": begin})

    def loss(forward, batch, key):
        logits = forward(batch.x_adv)
        apart = (logits - forward(batch.memory["begin"])).square().mean(1)
        value = F.cross_entropy(logits - batch.shared["mean"], batch.y, reduction="none") + apart
        return value, {}, {"logits": logits, "seen": batch.memory["seen"] + 1}

    def update(shared, memory):
        ramp = torch.arange(8, device=memory["logits"].device)[:, None] / 28
        return {"mean": (shared["mean"] + (ramp * memory["logits"]).sum(0)) / 2}

    return Objective(
        prepare,
        loss,
        memory=lambda sizes: {"delta": torch.zeros(sizes.shape), "seen": torch.tensor(0)},
        shared=lambda sizes: {"mean": torch.zeros(sizes.classes)},
        update=update,
    )


def prior_guided_by_torch(seed=0):
    module, delta, mean = net(seed), torch.zeros(12, 3, 8, 8), torch.zeros(5)
    for rows in POSITIONS:
        x, y = DATA.x[rows], DATA.y[rows]
        begin = (x + delta[rows]).clamp(0, 1).requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(module(begin), y), begin)
        z = (begin + EPS * grad.sign()).clamp(x - EPS, x + EPS).clamp(0, 1).detach()
        logits = module(z)
        descend(module, F.cross_entropy(logits - mean, y) + F.mse_loss(logits, module(begin)))
        first_wins(delta, rows, (z - x) / 2)
        mean = (mean + torch.arange(8) / 28 @ logits.detach()) / 2
    seen = sum(torch.isin(torch.arange(12), rows).long() for rows in POSITIONS)
    return dict(module.state_dict()), {"delta": delta, "seen": seen}, {"mean": mean}


def kept(state):
    return state.params, state.objective.memory, state.objective.shared
