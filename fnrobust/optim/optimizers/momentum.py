"""Optimisers with no bias correction: SGD, RMSprop and Lion."""

from __future__ import annotations

from typing import NamedTuple

from ... import tree
from ...errors import InputError, check_range
from ...tree import Leaves, Scalar, Tree
from .._arithmetic import add_scaled, average_square, root
from .._transform import Transform
from .decay import add_decay, is_zero


class MomentumState(NamedTuple):
    """Running sums shaped like the parameters, or None where an optimiser keeps none."""

    momentum: Tree
    square: Tree


def sgd(
    lr: Scalar,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """Stochastic gradient descent, as `torch.optim.SGD`.

    With d = g + weight_decay·w and m ← momentum·m + d, the update is −lr·m, or with Nesterov
    momentum −lr·(d + momentum·m). `mask` says which parameters are decayed: see `decay_mask`.
    """
    check_settings(lr, weight_decay, momentum=momentum)
    if nesterov and momentum == 0:
        raise InputError("Nesterov momentum needs a momentum above 0, such as 0.9.")

    def init(params: Tree) -> MomentumState:
        return MomentumState(tree.zeros_like(params) if momentum else None, None)

    def update(grads: Tree, state: MomentumState, params: Tree) -> tuple[Tree, MomentumState]:
        flat, build = tree.flatten(grads)
        if momentum == 0:
            gradient = add_decay(Leaves(flat), params, weight_decay, mask)
            return build(gradient.apply("mul", -lr).tensors), state
        old = Leaves(tree.leaves(state.momentum))
        if nesterov:
            gradient = add_decay(Leaves(flat), params, weight_decay, mask)
            velocity = add_scaled(gradient, old, momentum)
            step = add_scaled(gradient, velocity, momentum).apply("mul", -lr, reuse=True)
        else:
            velocity = add_scaled(Leaves(flat), old, momentum)
            velocity = add_decay(velocity, params, weight_decay, mask, reuse=True)
            step = velocity.apply("mul", -lr)
        return build(step.tensors), MomentumState(build(velocity.tensors), None)

    return Transform(init, update)


def rmsprop(
    lr: Scalar,
    *,
    alpha: float = 0.99,
    eps: float = 1e-8,
    momentum: float = 0.0,
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """RMSprop (Tieleman and Hinton 2012), as `torch.optim.RMSprop`.

    With d = g + weight_decay·w, v ← alpha·v + (1 − alpha)·d² and m ← momentum·m + d/(√v + eps),
    the update is −lr·m.
    """
    check_settings(lr, weight_decay, alpha=alpha, momentum=momentum)
    check_range("eps", eps, above=0)

    def init(params: Tree) -> MomentumState:
        return MomentumState(tree.zeros_like(params) if momentum else None, tree.zeros_like(params))

    def update(grads: Tree, state: MomentumState, params: Tree) -> tuple[Tree, MomentumState]:
        flat, build = tree.flatten(grads)
        gradient = add_decay(Leaves(flat), params, weight_decay, mask)
        square = average_square(Leaves(tree.leaves(state.square)), gradient, alpha)
        velocity = gradient / root(square).apply("add", eps, reuse=True)
        if momentum:
            old = Leaves(tree.leaves(state.momentum))
            velocity = add_scaled(velocity, old, momentum, reuse=True)
        kept = MomentumState(build(velocity.tensors) if momentum else None, build(square.tensors))
        return build(velocity.apply("mul", -lr).tensors), kept

    return Transform(init, update)


def lion(
    lr: Scalar,
    *,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """Lion (Chen et al. 2023), as `timm.optim.Lion`.

    The update is −lr·(sign(β₁·m + (1 − β₁)·g) + weight_decay·w); then m ← β₂·m + (1 − β₂)·g.
    """
    check_settings(lr, weight_decay, beta1=betas[0], beta2=betas[1])

    def init(params: Tree) -> MomentumState:
        return MomentumState(tree.zeros_like(params), None)

    def update(grads: Tree, state: MomentumState, params: Tree) -> tuple[Tree, MomentumState]:
        flat, build = tree.flatten(grads)
        gradient, old = Leaves(flat), Leaves(tree.leaves(state.momentum))
        direction = old.apply("lerp", gradient, 1 - betas[0]).apply("sign", reuse=True)
        step = descend(direction, lr, params, lr, weight_decay, mask)
        mean = old.apply("lerp", gradient, 1 - betas[1])
        return build(step.tensors), MomentumState(build(mean.tensors), None)

    return Transform(init, update)


def descend(
    direction: Leaves, size: Scalar, params: Tree, lr: Scalar, weight_decay: Scalar, mask: Tree
) -> Leaves:
    """−size·direction − lr·weight_decay·w. This may overwrite `direction`."""
    step = direction.apply("mul", -size, reuse=True)
    if is_zero(weight_decay):
        return step
    return add_decay(step, params, -lr * weight_decay, mask, reuse=True)


def check_settings(lr: Scalar, weight_decay: Scalar, **decays: float) -> None:
    """Refuse a negative rate or weight decay, and averaging weights outside [0, 1)."""
    check_range("The learning rate", lr, at_least=0)
    check_range("weight_decay", weight_decay, at_least=0)
    for name, value in decays.items():
        check_range(name, value, at_least=0, below=1)
