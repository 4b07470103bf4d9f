"""K-FAC and EKFAC, with the options of TrojanZoo. `_layers` names the axes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InputError, check_range
from ...parallel import World
from ...torch_internals.tracing import replaceable
from ._layers import Layer, find_layers
from .capture import Call
from .preconditioner import Factors, LayerRule, Preconditioner, layerwise

_CHUNK = 2**26
"""The most entries of per-example gradients that EKFAC forms at once."""


class KfacState(NamedTuple):
    """One layer's damped inverses, and its averaged factors if they have a memory."""

    ready: Tensor
    input_inverse: Tensor
    output_inverse: Tensor
    factors: tuple[Tensor, Tensor] | None


@replaceable
class EkfacState(NamedTuple):
    """One layer's eigenvectors, and for a running average its second moments and batch size."""

    ready: Tensor
    input_basis: Tensor
    output_basis: Tensor
    moments: Tensor | None
    examples: Tensor


def kfac(
    module: nn.Module,
    *,
    damping: float = 0.1,
    period: int = 1,
    alpha: float = 1.0,
    sua: bool = False,
    pi: bool = False,
    constrain_norm: bool = False,
    max_size: int = 8192,
    world: World | None = None,
) -> Preconditioner:
    """K-FAC (Martens and Grosse 2015; Grosse and Martens 2016) on the empirical Fisher.

    A and G are the second moments of a layer's input patches and output gradients, over the
    examples and the T positions. Its gradient D, with the bias as last column, becomes
    (G + √(damping/(Tπ))·I)⁻¹·D·(A + √(damping·π/T)·I)⁻¹/T. Tokens and repeated calls count as
    positions, and each group of a convolution has its own factors.

    Args:
        module: The module that `functional` was given. It is read here, so build the
            preconditioner once, outside the step.
        alpha: The weight of the new factors at a refresh, against their average so far.
        sua: Take a convolution's A over its channels only, which is far smaller.
        pi: Balance the damping with π = mean(diag A)/mean(diag G), and not π = 1.
        constrain_norm: Divide the preconditioned gradients D′ by √Σ⟨D, D′⟩, summed over layers.
        max_size: Layers with a factor of more rows are left out, with a warning.
        world: The processes over which the factors are averaged.
    """
    _check(damping, period, alpha)

    def init(layer: Layer, like: Tensor) -> KfacState:
        factors = _identities(layer, like) if alpha < 1 else None
        return KfacState(like.new_zeros((), dtype=torch.bool), *_identities(layer, like), factors)

    def refresh(layer: Layer, old: KfacState, factors: Factors) -> KfacState:
        a, g = factors.a, factors.g
        if old.factors is not None:
            kept = old.ready.to(a.dtype) * (1 - alpha)
            a, g = a.lerp(old.factors[0], kept), g.lerp(old.factors[1], kept)
        balance = (_mean_diagonal(a) / _mean_diagonal(g)).sqrt() if pi else a.new_ones(())
        balance = torch.where(balance.isfinite() & (balance > 0), balance, 1.0)
        shift = (damping / factors.positions) ** 0.5
        return KfacState(
            ready=torch.ones_like(old.ready),
            input_inverse=_damped_inverse(a, shift * balance),
            output_inverse=_damped_inverse(g, shift / balance) / factors.positions,
            factors=(a, g) if alpha < 1 else None,
        )

    def solve(
        layer: Layer, state: KfacState, d: Tensor, calls: list[Call]
    ) -> tuple[Tensor, KfacState]:
        return _sandwich(state.output_inverse, d, state.input_inverse), state

    layers = find_layers(module, sua=sua, max_size=max_size)
    rule, group = LayerRule(init, refresh, solve), world or World()
    return layerwise(layers, rule, period=period, constrain_norm=constrain_norm, world=group)


def ekfac(
    module: nn.Module,
    *,
    damping: float = 0.1,
    period: int = 1,
    running_average: bool = False,
    alpha: float = 1.0,
    sua: bool = False,
    constrain_norm: bool = False,
    max_size: int = 8192,
    world: World | None = None,
) -> Preconditioner:
    """Eigenvalue-corrected K-FAC (George et al. 2018). See `kfac` for the other arguments.

    A refresh takes the eigenvectors of A and G from one batch. In that basis, each entry of the
    gradient D is divided by S + damping, where S is the mean square of that entry over the
    examples of the current batch.

    Args:
        running_average: Need no per-example gradients: a refresh sets S to T times the products
            of the eigenvalues, and each step sets S ← alpha·S + (1 − alpha)·N·D², for N examples.
        alpha: The weight of the past, which is the opposite of its meaning in `kfac`.
    """
    _check(damping, period, alpha)
    if alpha != 1 and not running_average:
        raise InputError(f"EKFAC's alpha is {alpha}, but acts only with running_average on.")
    group = world or World()

    def init(layer: Layer, like: Tensor) -> EkfacState:
        shape = layer.groups, layer.offsets, layer.outputs, layer.inputs
        moments = like.new_zeros(shape) if running_average else None
        ready = like.new_zeros((), dtype=torch.bool)
        return EkfacState(ready, *_identities(layer, like), moments, like.new_zeros(()))

    def refresh(layer: Layer, old: EkfacState, factors: Factors) -> EkfacState:
        a_values, a_basis = _eigen(factors.a)
        g_values, g_basis = _eigen(factors.g)
        moments = None
        if running_average:
            moments = factors.positions * g_values[:, None, :, None] * a_values[:, None, None, :]
            moments = moments.repeat(1, layer.offsets, 1, 1)
        examples = torch.full_like(old.examples, factors.examples)
        return EkfacState(torch.ones_like(old.ready), a_basis, g_basis, moments, examples)

    def solve(
        layer: Layer, state: EkfacState, d: Tensor, calls: list[Call]
    ) -> tuple[Tensor, EkfacState]:
        d = _sandwich(state.output_basis.mT, d, state.input_basis)
        if state.moments is None:
            moments = group.mean(_mean_squares(layer, state, calls))
        else:
            moments = alpha * state.moments + (1 - alpha) * state.examples * d.square()
            state = state._replace(moments=moments)
        return _sandwich(state.output_basis, d / (moments + damping), state.input_basis.mT), state

    layers = find_layers(module, sua=sua, max_size=max_size)
    rule = LayerRule(init, refresh, solve, needs_calls=not running_average)
    return layerwise(layers, rule, period=period, constrain_norm=constrain_norm, world=group)


def _mean_squares(layer: Layer, state: EkfacState, calls: list[Call]) -> Tensor:
    """The mean over the examples of their squared gradients in the eigenbasis, as gkoi."""
    x = layer.patches(calls)
    s = torch.einsum("gnto,gop->gntp", layer.output_grads(calls), state.output_basis)
    examples, positions = s.shape[1:3]
    rotate_first = positions <= layer.outputs  # Whichever takes fewer multiplications.
    if rotate_first:
        x = torch.einsum("gknti,gij->gkntj", x, state.input_basis)
    if positions == 1:
        return torch.einsum("gnto,gknti->gkoi", s.square(), x.square()) / examples
    size = max(_CHUNK // (layer.groups * layer.offsets * layer.outputs * layer.inputs), 1)
    total = s.new_zeros(())
    for s_part, x_part in zip(s.split(size, 1), x.split(size, 2), strict=True):
        each = torch.einsum("gnto,gknti->gknoi", s_part, x_part)
        if not rotate_first:
            each = torch.einsum("gknoi,gij->gknoj", each, state.input_basis)
        total = total + each.square().sum(2)
    return total / examples


def _sandwich(left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
    """left·matrix·right, for each group and each kernel offset."""
    return torch.einsum("gkpi,gij->gkpj", torch.einsum("gpo,gkoi->gkpi", left, matrix), right)


def _identities(layer: Layer, like: Tensor) -> tuple[Tensor, Tensor]:
    a, g = like.new_ones(layer.groups, layer.inputs), like.new_ones(layer.groups, layer.outputs)
    return a.diag_embed(), g.diag_embed()


def _mean_diagonal(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)


def _damped_inverse(factor: Tensor, shift: Tensor) -> Tensor:
    # Rounding can leave a damped factor indefinite, which LU survives and Cholesky does not.
    return torch.linalg.inv_ex(factor + shift.expand(factor.shape[:2]).diag_embed())[0]


def _eigen(factor: Tensor) -> tuple[Tensor, Tensor]:
    # In float32 the solver may fail to converge on factors of low rank.
    values, vectors = torch.linalg.eigh(factor.double())
    return values.clamp(min=0).to(factor.dtype), vectors.to(factor.dtype)


def _check(damping: float, period: int, alpha: float) -> None:
    check_range("damping", damping, above=0)
    check_range("period", period, at_least=1)
    check_range("alpha", alpha, at_least=0, at_most=1)
