"""A tiny model, batch and method that have one of everything."""

import torch
from torch import nn

from fnrobust import attacks, optim, random, training, tree
from fnrobust.models import functional
from fnrobust.training import Batch, Execution, Method, make_trainer

SETTINGS = {"lr": 0.05, "eps": 0.1, "sigma": 0.02}


def module(seed=0, dropout=0.2, norm=nn.BatchNorm2d):
    with random.forked(random.key(seed)):
        return nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1, bias=False),
            norm(4),
            nn.Tanh(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(64, 5),
        )


def batch(seed=0, count=8):
    a, b = random.split(random.key(seed))
    return Batch(random.uniform(a, (count, 3, 8, 8)), random.randint(b, 5, (count,)))


def method(lr, eps, sigma):
    return Method(
        training.adversarial(attacks.apgd(attacks.l2(eps), steps=2, random_start=True)),
        optim.sgd(lr, momentum=0.9),
        optim.arwp(sigma),
        ema=optim.ema(0.9),
    )


def start(method=method, net=None, settings=None, device="cpu", options=None, **execution):
    """A trainer and its first state."""
    model = functional(module() if net is None else net)
    trainer = make_trainer(model, method, Execution(**execution), **(options or {}))
    if settings is None:
        settings = {} if isinstance(method, Method) else SETTINGS
    return trainer, trainer.init(random.key(0, device), **settings)


def run(step, state, steps=3, device="cpu"):
    for i in range(steps):
        state, metrics = step(state, tree.map(lambda t: t.to(device), batch(i)))
    return state, metrics


def assert_close(a, b, tolerance=1e-5):
    """Two trees agree. With a tolerance of 0, bit for bit."""
    torch.testing.assert_close(
        tree.named(a), tree.named(b), rtol=tolerance, atol=tolerance, check_device=False
    )
