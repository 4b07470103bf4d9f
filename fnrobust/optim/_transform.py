"""Gradient transformations: what they are, how they combine, and clipping."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tree
from ..errors import check_range
from ..tree import Scalar, Tree
from ._arithmetic import row_norms


class Transform(NamedTuple):
    """A pair of pure functions that turn gradients into updates, as in optax.

    Attributes:
        init: `init(params) -> state`, a tree of tensors.
        update: `update(grads, state, params) -> updates, state`. The new parameters are
            `tree.add(params, updates)`.
        traceable: Whether `update` can be compiled, vmapped and captured in a CUDA graph. It
            cannot if it reads a tensor's value, as the optimisers of `from_torch` do.
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
    traceable: bool = True


def chain(*transforms: Transform) -> Transform:
    """Apply transformations in turn, as in `chain(clip_by_norm(1.0), adamw(1e-3))`."""

    def init(params: Tree) -> Tree:
        return tuple([transform.init(params) for transform in transforms])

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        states = []
        for transform, old in zip(transforms, state, strict=True):
            grads, new = transform.update(grads, old, params)
            states.append(new)
        return grads, tuple(states)

    return Transform(init, update, all(transform.traceable for transform in transforms))


def clip_by_norm(limit: Scalar) -> Transform:
    """g·min(1, limit/(‖g‖₂ + 10⁻⁶)), with one norm over all leaves."""
    check_range("The clipping limit", limit, above=0)

    def clip(grads: Tree, params: Tree) -> Tree:
        return tree.scale(grads, (limit / (tree.norm(grads) + 1e-6)).clamp(max=1))

    return _stateless(clip)


def clip_by_value(limit: Scalar) -> Transform:
    """Clamp every entry to [−limit, limit]."""
    check_range("The clipping limit", limit, above=0)

    def clip(grads: Tree, params: Tree) -> Tree:
        low = -limit
        return tree.map(lambda g: g.clamp(low, limit), grads)

    return _stateless(clip)


def clip_adaptive(limit: Scalar) -> Transform:
    """Adaptive gradient clipping (Brock et al. 2021).

    The gradient of each unit is shortened to at most limit·max(‖w‖₂, 10⁻³). A unit is a slice
    along the first axis, or the whole tensor if its rank is 0 or 1.
    """
    check_range("The clipping limit", limit, above=0)

    def clip(grad: Tensor, weight: Tensor) -> Tensor:
        bound, norm = row_norms(weight).clamp(min=1e-3) * limit, row_norms(grad)
        return grad * torch.where(norm < bound, 1.0, bound / norm.clamp(min=1e-6))

    return _stateless(lambda grads, params: tree.map(clip, grads, params))


def _stateless(function: Callable[[Tree, Tree], Tree]) -> Transform:
    return Transform(lambda params: (), lambda grads, state, params: (function(grads, params), ()))
