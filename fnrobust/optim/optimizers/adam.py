"""Adam and its relatives.

All keep m ← β₁·m + (1 − β₁)·g and v ← β₂·v + (1 − β₂)·g². After t steps the estimates without
bias are m̂ = m/(1 − β₁ᵗ) and v̂ = v/(1 − β₂ᵗ).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import tree
from ...errors import check_range
from ...tree import Leaves, Scalar, Tree
from .._arithmetic import add_scaled, average_square, root
from .._transform import Transform
from .decay import add_decay, decayed, is_zero
from .momentum import check_settings, descend

Betas = tuple[float, float]


class AdamState(NamedTuple):
    """The steps taken, and the running means of the gradient and of its square."""

    steps: Tensor
    mean: Tree
    square: Tree


class NAdamState(NamedTuple):
    """Adam's state, and the product of the momentum weights so far."""

    moments: AdamState
    product: Tensor


def adam(
    lr: Scalar,
    *,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """Adam (Kingma and Ba 2015), as `torch.optim.Adam`: the update is −lr·m̂/(√v̂ + eps).

    weight_decay·w is added to the gradient first, where `mask` allows: see `decay_mask`.
    """
    _check(lr, weight_decay, betas, eps)
    return _coupled(adamw(lr, betas=betas, eps=eps, weight_decay=0.0), weight_decay, mask)


def adamw(
    lr: Scalar,
    *,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Scalar = 0.01,
    mask: Tree = None,
) -> Transform:
    """AdamW (Loshchilov and Hutter 2019), as `torch.optim.AdamW`.

    The update is −lr·(m̂/(√v̂ + eps) + weight_decay·w).
    """
    _check(lr, weight_decay, betas, eps)

    def step(mean: Leaves, square: Leaves, t: Tensor, params: Tree) -> Leaves:
        direction = mean / _denominator(square, _bias_correction(betas[1], t), eps)
        return descend(
            direction, lr / _bias_correction(betas[0], t), params, lr, weight_decay, mask
        )

    return _from_moments(step, betas)


def adabelief(
    lr: Scalar,
    *,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-16,
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """AdaBelief (Zhuang et al. 2020), as timm's "adabelief", which is not rectified.

    This is AdamW with v ← β₂·v + (1 − β₂)·(g − m)² + eps.
    """
    _check(lr, weight_decay, betas, eps)

    def update(grads: Tree, state: AdamState, params: Tree) -> tuple[Tree, AdamState]:
        flat, build = tree.flatten(grads)
        mean = Leaves(tree.leaves(state.mean)).apply("lerp", Leaves(flat), 1 - betas[0])
        square = average_square(Leaves(tree.leaves(state.square)), Leaves(flat) - mean, betas[1])
        square = square.apply("add", eps, reuse=True)
        state = AdamState(state.steps + 1, build(mean.tensors), build(square.tensors))
        t = state.steps.to(flat[0].dtype)
        direction = mean / _denominator(square, _bias_correction(betas[1], t), eps)
        step = descend(
            direction, lr / _bias_correction(betas[0], t), params, lr, weight_decay, mask
        )
        return build(step.tensors), state

    return Transform(_init, update)


def radam(
    lr: Scalar,
    *,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """Rectified Adam (Liu et al. 2020), as `torch.optim.RAdam`, with decay as in `adam`.

    The update is −lr·m̂ while v rests on an effective ρ ≤ 5 gradients. Afterwards it is Adam's,
    times a factor that rises to 1 with ρ.
    """
    _check(lr, weight_decay, betas, eps)
    limit = 2 / (1 - betas[1]) - 1

    def step(mean: Leaves, square: Leaves, t: Tensor, params: Tree) -> Leaves:
        # ρ is a small difference of large numbers, so it is computed in float64.
        correction = _bias_correction(betas[1], t.double())
        rho = limit - 2 * t * (1 - correction) / correction
        factor = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * correction
        is_adaptive = rho > 5
        # The factor may be negative until then, and its root would make any derivative NaN.
        rectifier = torch.where(is_adaptive, factor, 1.0).sqrt()
        adaptive = torch.where(is_adaptive, rectifier, 0.0).to(t.dtype)
        direction = mean / root(square).apply("add", eps, reuse=True)
        direction = direction.apply("mul", adaptive, reuse=True)
        direction = add_scaled(direction, mean, (~is_adaptive).to(t.dtype), reuse=True)
        return direction.apply("mul", -lr / _bias_correction(betas[0], t), reuse=True)

    return _coupled(_from_moments(step, betas), weight_decay, mask)


def nadam(
    lr: Scalar,
    *,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    momentum_decay: float = 4e-3,
    weight_decay: Scalar = 0.0,
    mask: Tree = None,
) -> Transform:
    """Adam with Nesterov momentum (Dozat 2016), as `torch.optim.NAdam`, with decay as in `adam`.

    With μₜ = β₁·(1 − 0.96^(t·momentum_decay)/2) and Pₜ = μ₁⋯μₜ, m̂ becomes
    μₜ₊₁·m/(1 − Pₜ₊₁) + (1 − μₜ)·g/(1 − Pₜ).
    """
    _check(lr, weight_decay, betas, eps)
    check_range("momentum_decay", momentum_decay, at_least=0)

    def init(params: Tree) -> NAdamState:
        return NAdamState(_init(params), tree.leaves(params)[0].new_ones(()))

    def update(grads: Tree, state: NAdamState, params: Tree) -> tuple[Tree, NAdamState]:
        flat, build = tree.flatten(grads)
        mean, square, t, moments = _advance(grads, state.moments, betas)
        now = betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay))
        coming = betas[0] * (1 - 0.5 * 0.96 ** ((t + 1) * momentum_decay))
        product = state.product * now
        step = mean.apply("mul", -lr * coming / (1 - product * coming))
        step = add_scaled(step, Leaves(flat), -lr * (1 - now) / (1 - product), reuse=True)
        step = step.apply(
            "div", _denominator(square, _bias_correction(betas[1], t), eps), reuse=True
        )
        return build(step.tensors), NAdamState(moments, product)

    return _coupled(Transform(init, update), weight_decay, mask)


def lamb(
    lr: Scalar,
    *,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-6,
    max_grad_norm: float | None = 1.0,
    weight_decay: Scalar = 0.01,
    mask: Tree = None,
) -> Transform:
    """LAMB (You et al. 2020), as `timm.optim.Lamb`.

    The whole gradient is first shortened to `max_grad_norm`. With u = m̂/(√v̂ + eps) +
    weight_decay·w, a tensor's update is −lr·u·‖w‖₂/‖u‖₂. The ratio is left out for tensors
    that are not decayed, and where either norm is zero.
    """
    _check(lr, weight_decay, betas, eps)
    check_range("max_grad_norm", max_grad_norm, above=0)

    def update(grads: Tree, state: AdamState, params: Tree) -> tuple[Tree, AdamState]:
        if max_grad_norm is not None:
            norm = tree.norm(grads).clamp(min=1e-12)
            grads = tree.scale(grads, (max_grad_norm / norm).clamp(max=1))
        mean, square, t, state = _advance(grads, state, betas)
        direction = mean / _denominator(square, _bias_correction(betas[1], t), eps)
        direction = direction.apply("div", _bias_correction(betas[0], t), reuse=True)
        direction = add_decay(direction, params, weight_decay, mask, reuse=True)
        weights, build = tree.flatten(params)
        if is_zero(weight_decay):
            return build(direction.apply("mul", -lr).tensors), state
        weight_norms, update_norms = Leaves(weights).norms(), direction.norms()
        has_ratio = (weight_norms > 0) & (update_norms > 0) & (weight_decay != 0)
        ratios = weight_norms / torch.where(has_ratio, update_norms, 1.0)
        sizes = -lr * torch.where(has_ratio, ratios, 1.0)
        leaves = zip(direction.tensors, sizes.unbind(), decayed(params, mask), strict=True)
        return build([leaf * (size if adapt else -lr) for leaf, size, adapt in leaves]), state

    return Transform(_init, update)


def _from_moments(
    step: Callable[[Leaves, Leaves, Tensor, Tree], Leaves], betas: Betas
) -> Transform:
    """The optimiser whose update is `step(m, v, t, params)`."""

    def update(grads: Tree, state: AdamState, params: Tree) -> tuple[Tree, AdamState]:
        mean, square, t, state = _advance(grads, state, betas)
        _, build = tree.flatten(grads)
        return build(step(mean, square, t, params).tensors), state

    return Transform(_init, update)


def _coupled(inner: Transform, weight_decay: Scalar, mask: Tree) -> Transform:
    """`inner`, with weight decay added to its gradient."""

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        flat, build = tree.flatten(grads)
        gradient = add_decay(Leaves(flat), params, weight_decay, mask)
        return inner.update(build(gradient.tensors), state, params)

    return Transform(inner.init, update)


def _init(params: Tree) -> AdamState:
    steps = tree.leaves(params)[0].new_zeros((), dtype=torch.int64)
    return AdamState(steps, tree.zeros_like(params), tree.zeros_like(params))


def _advance(
    grads: Tree, state: AdamState, betas: Betas
) -> tuple[Leaves, Leaves, Tensor, AdamState]:
    """The new m, v and t, and the state that holds them."""
    flat, build = tree.flatten(grads)
    mean = Leaves(tree.leaves(state.mean)).apply("lerp", Leaves(flat), 1 - betas[0])
    square = average_square(Leaves(tree.leaves(state.square)), Leaves(flat), betas[1])
    state = AdamState(state.steps + 1, build(mean.tensors), build(square.tensors))
    return mean, square, state.steps.to(flat[0].dtype), state


def _bias_correction(beta: Scalar, t: Tensor) -> Tensor:
    """1 − βᵗ, accurately also in float32."""
    if isinstance(beta, Tensor):
        return -torch.expm1(t * beta.log())
    return -torch.expm1(t * math.log(beta)) if beta else torch.ones_like(t)


def _denominator(square: Leaves, correction: Tensor, eps: float) -> Leaves:
    """√v̂ + eps."""
    deviation = root(square).apply("mul", correction.rsqrt(), reuse=True)
    return deviation.apply("add", eps, reuse=True)


def _check(lr: Scalar, weight_decay: Scalar, betas: Betas, eps: float) -> None:
    check_settings(lr, weight_decay, beta1=betas[0], beta2=betas[1])
    check_range("eps", eps, above=0)
