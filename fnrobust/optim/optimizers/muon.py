"""Muon: momentum that is orthogonalised for hidden weights, and AdamW for all others."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import tree
from ...errors import InputError, check_range, choose, unknown
from ...tree import Leaves, Scalar, Tree
from ...tree.types import Weights
from .._transform import Transform
from .adam import AdamState, Betas, adamw
from .momentum import check_settings, descend

_A, _B, _C = 3.4445, -4.775, 2.0315
"""The coefficients of the Newton–Schulz iteration."""

_SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}

_NEGLIGIBLE = 1e-12
"""The momentum of a dead unit decays to subnormal numbers, which a CPU multiplies very slowly."""


class MuonState(NamedTuple):
    """The momentum of the hidden weights, and AdamW's state for the rest, if there are any."""

    momentum: Weights
    rest: AdamState | None


def muon(
    lr: Scalar,
    *,
    hidden: Collection[str] | None = None,
    momentum: float = 0.95,
    iterations: int = 5,
    scaling: str = "match_rms_adamw",
    adamw_factor: float = 1.0,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Scalar = 0.01,
    mask: Tree = None,
) -> Transform:
    """Muon (Jordan et al. 2024) for the hidden weights, and AdamW for the other parameters.

    A hidden weight is taken as a matrix of outputs × the rest. Its Nesterov momentum is scaled to
    unit Frobenius norm, and X ← 3.4445·X + (−4.775·A + 2.0315·A²)·X with A = X·Xᵀ brings its
    singular values near 1. The update is −lr·(s·X + weight_decay·w). That is `torch.optim.Muon`,
    except that the arithmetic has the weights' own type and not bfloat16.

    Args:
        hidden: The names of the hidden weights, which `models.hidden_weights` finds. By default
            they are the matrices and kernels named "weight", less the first and the last.
        scaling: With "match_rms_adamw", s = 0.2·√max(rows, columns), so that AdamW's rate and decay
            suit Muon too. With "original", s = √max(1, rows/columns), for rates near 0.02.
        adamw_factor: AdamW's rate is this times `lr`. `betas` and `eps` are AdamW's too.
    """
    check_settings(lr, weight_decay, momentum=momentum)
    check_range("iterations", iterations, at_least=1, at_most=100)
    check_range("adamw_factor", adamw_factor, at_least=0)
    scale = choose("scaling", scaling, _SCALINGS)

    def adamw_for(names: Collection[str]) -> Transform:
        rate, decayed = lr * adamw_factor, _select(mask, names)
        return adamw(rate, betas=betas, eps=eps, weight_decay=weight_decay, mask=decayed)

    def init(params: Weights) -> MuonState:
        inner = _hidden_names(hidden, params)
        others = [name for name in params if name not in inner]
        moments = adamw_for(others).init(_select(params, others)) if others else None
        return MuonState(tree.zeros_like(_select(params, inner)), moments)

    def update(grads: Weights, state: MuonState, params: Weights) -> tuple[Weights, MuonState]:
        inner = sorted(state.momentum)  # In the order of the leaves.
        gradient = Leaves([grads[name] for name in inner])
        mean = Leaves(tree.leaves(state.momentum)).apply("lerp", gradient, 1 - momentum)
        nesterov = gradient.apply("lerp", mean, momentum)
        directions = Leaves(_orthogonalised(nesterov.tensors, iterations, scale))
        steps = descend(
            directions, lr, _select(params, inner), lr, weight_decay, _select(mask, inner)
        )
        updates = dict(zip(inner, steps.tensors, strict=True))
        means = dict(zip(inner, mean.tensors, strict=True))

        others = [name for name in params if name not in state.momentum]
        moments = None
        if others:
            other_updates, moments = adamw_for(others).update(
                _select(grads, others), state.rest, _select(params, others)
            )
            updates = {**updates, **other_updates}
        return _select(updates, params), MuonState(_select(means, state.momentum), moments)

    return Transform(init, update)


def _select(values: Tree, names: Collection[str]) -> Tree:
    """The entries of a dictionary that have these names, in their order. None stays None."""
    return None if values is None else {name: values[name] for name in names}


def _hidden_names(hidden: Collection[str] | None, params: Weights) -> list[str]:
    if not isinstance(params, dict):
        raise InputError(f"Muon needs a dictionary of parameters, not {type(params).__name__}.")
    matrices = [name for name, param in params.items() if param.ndim > 1]
    if hidden is None:
        return [name for name in matrices if "weight" in name][1:-1]
    for name in hidden:
        if name not in matrices:
            raise unknown("matrix or kernel", name, matrices)
    return [name for name in matrices if name in hidden]


def _orthogonalised(
    tensors: list[Tensor], iterations: int, scale: Callable[[int, int], float]
) -> list[Tensor]:
    """Those of one shape go through the iteration together. Each keeps its memory layout."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for i, t in enumerate(tensors):
        groups.setdefault((t.dtype, *t.shape), []).append(i)
    results = list(tensors)
    for group in groups.values():
        x = torch.stack([tensors[i].flatten(1) for i in group])
        rows, columns = x.shape[1:]
        x = F.hardshrink(x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7), _NEGLIGIBLE)
        x = _newton_schulz(x, iterations)
        for i, matrix in zip(group, (x * scale(rows, columns)).unbind(), strict=True):
            results[i] = torch.empty_like(tensors[i]).copy_(matrix.reshape(tensors[i].shape))
    return results


def _newton_schulz(x: Tensor, iterations: int) -> Tensor:
    """The iteration on a stack of matrices.

    Each pass is X ← P·X for a polynomial P in A, so A ← P·A·P. For a wide X, following A alone and
    applying the product of the P's once takes far fewer multiplications. It amplifies A's rounding
    twelvefold in each pass, which float32 bears for five passes, and a GPU's TF32 does not.
    """
    if x.shape[1] > x.shape[2]:
        return _newton_schulz(x.mT, iterations).mT
    is_wide = x.shape[2] >= 2 * x.shape[1]
    span = 5 if x.is_cpu and is_wide else 1  # The passes that are applied to X at once.
    eye = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    constant, linear = _A * eye, _B * eye
    for done in range(0, iterations, span):
        gram = x @ x.mT
        product = factor = gram @ (_C * gram + linear) + constant
        for _ in range(min(span, iterations - done) - 1):
            gram = factor @ gram @ factor
            factor = gram @ (_C * gram + linear) + constant
            product = factor @ product
        x = product @ x
    return x
