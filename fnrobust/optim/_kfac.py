"""K-FAC and EKFAC, with the options of TrojanZoo. `_layers` names the axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .. import tree
from ..errors import InputError, check_range
from ..parallel import World
from ..torch_internals.tracing import replaceable
from ..tree import Tree
from ..tree.types import Weights
from ._capture import Call, Captures
from ._layers import Layer, find_layers

_CHUNK = 2**26
"""The most entries of per-example gradients that EKFAC forms at once."""


class Precondition(Protocol):
    def __call__(
        self, grads: Weights, state: Tree, captures: Captures | None = None
    ) -> tuple[Weights, Tree]: ...


class Preconditioner(NamedTuple):
    """Replaces the gradients of linear and 2-D convolution layers; the others pass through.

    With `loss_fn(params, tap) -> mean loss, aux`, a step is, outside autocast:

        loss, aux, grads, captures = capture(loss_fn, params)
        if step % preconditioner.period == 0:
            state = preconditioner.refresh(state, captures)
        grads, state = preconditioner.apply(world.mean(grads), state, captures)

    Attributes:
        period: The steps between refreshes.
        needs_captures: Whether `apply` reads the captures. If not, steps with no refresh can
            use `tree.value_and_grad` and pass none.
        init: `init(params) -> state`, which is also the reset. A layer's gradient passes
            through until a refresh has seen that layer.
        refresh: `refresh(state, captures) -> state`. It factorises matrices, which synchronises,
            so keep it out of a compiled or captured step. A layer whose captures are not
            finite, as after an overflow in float16, keeps its state.
        apply: `apply(grads, state, captures=None) -> grads, state`, for any unscaled gradient
            that is averaged over the processes. It compiles.
    """

    period: int
    needs_captures: bool
    init: Callable[[Weights], Tree]
    refresh: Callable[[Tree, Captures], Tree]
    apply: Precondition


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

    def refresh(layer: Layer, old: KfacState, a: Tensor, g: Tensor, n: int, t: int) -> KfacState:
        if old.factors is not None:
            kept = old.ready.to(a.dtype) * (1 - alpha)
            a, g = a.lerp(old.factors[0], kept), g.lerp(old.factors[1], kept)
        balance = (_mean_diagonal(a) / _mean_diagonal(g)).sqrt() if pi else a.new_ones(())
        balance = torch.where(balance.isfinite() & (balance > 0), balance, 1.0)
        shift = (damping / t) ** 0.5
        inverses = _damped_inverse(a, shift * balance), _damped_inverse(g, shift / balance) / t
        return KfacState(torch.ones_like(old.ready), *inverses, (a, g) if alpha < 1 else None)

    def solve(layer: Layer, state: KfacState, d: Tensor, calls: Any) -> tuple[Tensor, KfacState]:
        return _sandwich(state.output_inverse, d, state.input_inverse), state

    layers = find_layers(module, sua=sua, max_size=max_size)
    return _assemble(layers, init, refresh, solve, period, False, constrain_norm, world or World())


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

    def refresh(layer: Layer, old: EkfacState, a: Tensor, g: Tensor, n: int, t: int) -> EkfacState:
        (a_values, a_basis), (g_values, g_basis) = _eigen(a), _eigen(g)
        moments = None
        if running_average:
            moments = t * g_values[:, None, :, None] * a_values[:, None, None, :]
            moments = moments.repeat(1, layer.offsets, 1, 1)
        examples = torch.full_like(old.examples, n)
        return EkfacState(torch.ones_like(old.ready), a_basis, g_basis, moments, examples)

    def solve(layer: Layer, state: EkfacState, d: Tensor, calls: Any) -> tuple[Tensor, EkfacState]:
        d = _sandwich(state.output_basis.mT, d, state.input_basis)
        if state.moments is None:
            moments = group.mean(_mean_squares(layer, state, calls))
        else:
            moments = alpha * state.moments + (1 - alpha) * state.examples * d.square()
            state = state._replace(moments=moments)
        return _sandwich(state.output_basis, d / (moments + damping), state.input_basis.mT), state

    layers = find_layers(module, sua=sua, max_size=max_size)
    within_batch = not running_average
    return _assemble(layers, init, refresh, solve, period, within_batch, constrain_norm, group)


def _assemble(
    layers: dict[str, Layer],
    init_layer: Callable[[Layer, Tensor], Any],
    refresh_layer: Callable[[Layer, Any, Tensor, Tensor, int, int], Any],
    solve: Callable[[Layer, Any, Tensor, list[Call] | None], tuple[Tensor, Any]],
    period: int,
    needs_captures: bool,
    constrain_norm: bool,
    world: World,
) -> Preconditioner:
    """A preconditioner from what it does to one layer."""

    def init(params: Weights) -> Tree:
        return {name: init_layer(layer, params[layer.weight]) for name, layer in layers.items()}

    def refresh(state: Tree, captures: Captures) -> Tree:
        state = dict(state)
        for name, layer in layers.items():
            if name not in captures:
                continue
            s, x = layer.output_grads(captures[name]), layer.factor_inputs(captures[name])
            factors = world.mean([v.mT @ v / v.shape[1] for v in (x, s.flatten(1, 2))])
            finite = tree.all_finite(factors)
            a, g = (torch.where(finite, factor, 0.0) for factor in factors)
            new = refresh_layer(layer, state[name], a, g, s.shape[1] * world.size, s.shape[2])
            state[name] = tree.map(Tensor.contiguous, tree.where(finite, new, state[name]))
        return state

    def apply(
        grads: Weights, state: Tree, captures: Captures | None = None
    ) -> tuple[Weights, Tree]:
        if needs_captures and captures is None:
            raise TypeError("EKFAC within a batch needs that batch's captures at every step.")
        state, found = dict(state), []
        for name, layer in layers.items():
            calls = None if captures is None else captures.get(name)
            if calls is not None or not needs_captures:
                matrix, state[name] = solve(layer, state[name], layer.matrix(grads), calls)
                idle = ~state[name].ready
                found += [(k, new, idle) for k, new in layer.tensors(matrix, grads).items()]
        if constrain_norm and found:
            products = [torch.where(idle, 0.0, (grads[k] * new).sum()) for k, new, idle in found]
            total = torch.stack(products).sum()
            scale = torch.where(total > 0, total.rsqrt(), 1.0)
            found = [(k, new * scale, idle) for k, new, idle in found]
        # The result of `where` has the layout of the original gradient, such as channels-last.
        return {**grads, **{k: torch.where(idle, grads[k], new) for k, new, idle in found}}, state

    return Preconditioner(period, needs_captures, init, refresh, apply)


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
