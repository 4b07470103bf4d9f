"""The steps that optimisers are made of, in few passes over memory.

Run eagerly, an optimiser's time goes on allocating and streaming tensors of the model's size.
So these functions fuse what torch can fuse, and `reuse` lets one overwrite a temporary.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..torch_internals.derivatives import is_differentiated
from ..torch_internals.tracing import is_plain_eager
from ..tree import Leaves, Scalar


def add_scaled(a: Leaves, b: Leaves, factor: Scalar, *, reuse: bool = False) -> Leaves:
    """a + factor·b."""
    if not isinstance(factor, Tensor):
        if torch.compiler.is_compiling():  # Inductor drops `alpha` when it fuses a product.
            return a + b * factor
        return a.apply("add", b, alpha=factor, reuse=reuse)
    if factor.is_cuda:  # Two launches in all, where broadcasting would take one for each leaf.
        return a.apply("add", b.apply("mul", factor), reuse=reuse)
    return a.apply("addcmul", b, Leaves([factor] * len(a.tensors)), reuse=reuse)


def average_square(average: Leaves, values: Leaves, decay: Scalar) -> Leaves:
    """decay·average + (1 − decay)·values²."""
    if isinstance(decay, Tensor):
        return lerp(average, values * values, 1 - decay)
    return (average * decay).apply("addcmul", values, values, value=1 - decay, reuse=True)


def root(squares: Leaves) -> Leaves:
    """The square root. Its derivative at 0 is 0 and not infinite, as that of a norm is.

    A weight that has had no gradient has a mean square of 0, and would make any derivative NaN.
    """
    if not is_differentiated(squares.tensors):
        return squares.apply("sqrt")

    def guarded_root(square: Tensor) -> Tensor:
        is_zero = square == 0
        return torch.where(is_zero, 0, torch.where(is_zero, 1, square).sqrt())

    return Leaves([guarded_root(square) for square in squares.tensors])


def row_norms(tensor: Tensor) -> Tensor:
    """The L2 norm of each slice along the first axis, or of the whole if the rank is 0 or 1.

    The result broadcasts against `tensor`.
    """
    if tensor.ndim <= 1:
        return torch.linalg.vector_norm(tensor)
    return torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim)), keepdim=True)


def lerp(a: Leaves, b: Leaves, share: Scalar) -> Leaves:
    """a + share·(b − a), which is exactly a at 0, b at 1, and either where they are equal."""
    if not isinstance(share, Tensor):
        return a.apply("lerp", b, share)
    if not (share.is_cuda and is_plain_eager()):
        return a.apply("lerp", b, Leaves([share] * len(a.tensors)))
    # The fused kernel takes no 0-d weight. So start from the nearer end, as that kernel does.
    far = (share >= 0.5).to(share.dtype)
    nearer = add_scaled(a.apply("mul", 1 - far), b, far, reuse=True)
    return nearer.apply("add", (b - a).apply("mul", share - far, reuse=True), reuse=True)
