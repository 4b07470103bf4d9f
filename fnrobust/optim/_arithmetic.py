"""The steps that optimisers are made of, in few passes over memory.

Run eagerly, an optimiser's time goes on allocating and streaming tensors of the model's size.
So these functions fuse what torch can fuse, and `reuse` lets one overwrite a temporary.
"""

from typing import Any

import torch
from torch import Tensor

from ..torch_internals.derivatives import is_differentiated
from ..torch_internals.tracing import foreach, is_plain_eager
from ..tree import Leaves, Scalar


def compute(op: str, first: Leaves, *rest: Any, reuse: bool = False, **constants: float) -> Leaves:
    """`torch.<op>` on each leaf. With `reuse`, nobody else holds `first`: it may be overwritten."""
    if not first.fuses(rest):
        columns = [x.tensors if isinstance(x, Leaves) else [x] * len(first.tensors) for x in rest]
        rows = zip(first.tensors, *columns, strict=True)
        return Leaves([getattr(torch, op)(*row, **constants) for row in rows])
    lists = [x.tensors if isinstance(x, Leaves) else x for x in rest]
    if not reuse:
        return Leaves(foreach(op)(first.tensors, *lists, **constants))
    foreach(f"{op}_")(first.tensors, *lists, **constants)
    return first


def add_scaled(a: Leaves, b: Leaves, factor: Scalar, *, reuse: bool = False) -> Leaves:
    """a + factor·b."""
    if not isinstance(factor, Tensor):
        if (
            torch.compiler.is_compiling()
        ):  # Inductor drops `alpha` when it fuses this with a product.
            return a + b * factor
        return compute("add", a, b, alpha=factor, reuse=reuse)
    if factor.is_cuda:  # Two launches in all, where broadcasting would take one for each leaf.
        return compute("add", a, b.apply("mul", factor), reuse=reuse)
    return compute("addcmul", a, b, Leaves([factor] * len(a.tensors)), reuse=reuse)


def average_square(average: Leaves, values: Leaves, decay: Scalar) -> Leaves:
    """decay·average + (1 − decay)·values²."""
    if isinstance(decay, Tensor):
        return lerp(average, values * values, 1 - decay)
    return compute("addcmul", average * decay, values, values, value=1 - decay, reuse=True)


def root(squares: Leaves) -> Leaves:
    """The square root. Its derivative at 0 is 0 and not infinite, as that of a norm is.

    A weight that has had no gradient has a mean square of 0, and would make any derivative NaN.
    """
    if not is_differentiated(squares.tensors):
        return squares.apply("sqrt")
    return Leaves([torch.where(t == 0, 1, t).sqrt() * (t != 0) for t in squares.tensors])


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
    return compute("add", nearer, compute("mul", b - a, share - far, reuse=True), reuse=True)
