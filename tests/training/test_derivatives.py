"""A derivative with respect to a setting is that of finite differences, or an error."""

import pytest
import tiny
import torch
from torch.autograd import forward_ad

from fnrobust import InputError, attacks, optim, random, training, tree

WITH_BETAS = ["adam", "adamw", "lamb", "adabelief", "radam", "nadam", "muon"]
OPTIMIZERS = [*WITH_BETAS, "sgd", "lion", "rmsprop"]

X = random.normal(random.key(0), (6, 4)).double()
X[:, 0] = 0  # So some weights never get a gradient.
SHAPES = {"a.weight": (4, 3), "b.weight": (3, 3), "c.weight": (3, 2), "unused": (2,)}
START = {k: random.normal(random.key(i), s).double() for i, (k, s) in enumerate(SHAPES.items())}
START["unused"] *= 0


def final_loss(optimizer, beta=1.0, steps=3):
    def loss(params):
        hidden = ((X @ params["a.weight"]).tanh() @ params["b.weight"]).tanh()
        return (hidden @ params["c.weight"] - 1).square().mean() + beta * hidden.mean(), None

    params, state = START, optimizer.init(START)
    for _ in range(steps):
        updates, state = optimizer.update(tree.value_and_grad(loss, params)[2], state, params)
        params = tree.add(params, updates)
    return tree.value_and_grad(loss, params)[0]


def assert_is_the_derivative(function, *values):
    at = torch.tensor(values, dtype=torch.float64)
    nudges = 1e-6 * torch.eye(len(at), dtype=torch.float64)
    expected = torch.stack([(function(*at + h) - function(*at - h)) / 2e-6 for h in nudges])
    assert expected.abs().min() > 1e-5
    found = torch.func.grad(lambda at: function(*at))(at)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-8)
    found = torch.func.jvp(lambda at: function(*at), (at,), (torch.ones_like(at),))[1]
    torch.testing.assert_close(found, expected.sum(), rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_by_hand_have_the_derivative_of_rate_decay_and_loss_weight(name):
    def function(lr, decay, beta):
        optimizer = getattr(optim, name)(lr, weight_decay=decay)
        return final_loss(optimizer, beta, steps=7 if name == "radam" else 3)

    assert_is_the_derivative(function, 0.05, 0.1, 0.5)


@pytest.mark.parametrize("name", WITH_BETAS)
def test_adams_relatives_have_the_derivative_of_their_betas(name):
    def function(*betas):
        return final_loss(getattr(optim, name)(0.05, betas=betas), steps=7)

    assert_is_the_derivative(function, 0.8, 0.95)


@pytest.mark.parametrize("clip", [optim.clip_by_norm, optim.clip_by_value, optim.clip_adaptive])
def test_clipping_has_the_derivative_of_its_limit(clip):
    assert_is_the_derivative(
        lambda limit, lr: final_loss(optim.chain(clip(limit), optim.sgd(lr, momentum=0.9))),
        0.1,
        0.1,
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_autograd_follows_an_optimiser_as_torch_func_does(name):
    def function(lr, scale):
        optimizer = getattr(optim, name)(lr, weight_decay=0.1)
        params, state = START, optimizer.init(START)
        for _ in range(2):
            grads = tree.map(lambda p: (p * scale).relu().sin(), params)
            updates, state = optimizer.update(grads, state, params)
            params = tree.add(params, updates)
        return tree.norm(params)

    at = torch.tensor([0.05, 0.7], dtype=torch.float64, requires_grad=True)
    expected = torch.func.grad(lambda at: function(*at))(at.detach())
    torch.testing.assert_close(torch.autograd.grad(function(*at), at)[0], expected)


def test_a_gradient_inside_a_loss_is_a_constant_under_vmap_as_it_is_without():
    def gradient(w):
        def loss(w):
            return tree.value_and_grad(lambda v: (v.square(), None), w)[2] * w, None

        return tree.value_and_grad(loss, w)[2]

    assert gradient(torch.tensor(3.0)) == tree.vmap(gradient)(torch.tensor([3.0])) == 6


def by_autograd(function, at):
    function(at.requires_grad_()).backward()


def in_forward_mode(function, at):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(at, torch.ones_like(at)))


WAYS = {
    "grad": lambda function, at: torch.func.grad(function)(at),
    "jvp": lambda function, at: torch.func.jvp(function, (at,), (at,)),
    "vmap": lambda function, at: torch.func.vmap(torch.func.grad(function))(at[None]),
    "compiled": lambda function, at: torch.compile(torch.func.grad(function), backend="eager")(at),
    "autograd": by_autograd,
    "forward mode": in_forward_mode,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_trainers_step_refuses_to_be_differentiated(way):
    def method(beta):
        objective = training.trades(attacks.pgd(attacks.linf(0.1), steps=1), beta=beta)
        return training.Method(objective, optim.adamw(0.01))

    trainer, state = tiny.start(method, settings={"beta": 6.0})
    batch = tiny.batch()

    def loss(beta):
        return trainer.step(state._replace(settings={"beta": beta}), batch)[1]["loss"]

    with pytest.raises(InputError, match="cannot be differentiated"):
        WAYS[way](loss, torch.tensor(6.0))
