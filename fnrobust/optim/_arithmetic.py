"""The steps that optimisers are made of, in few passes over memory.

Run eagerly, an optimiser's time goes on allocating and streaming tensors of the model's size.
So these functions fuse what torch can fuse, and `reuse` lets one overwrite a temporary.
"""

from typing import Any

import torch
from torch import Tensor

from .._leaves import Leaves
from .._tracing import is_plain_eager
from .._types import Scalar


def compute(op: str, first: Leaves, *rest: Any, reuse: bool = False, **constants: float) -> Leaves:
    """`torch.<op>` on each leaf. With `reuse`, nobody else holds `first`: it may be overwritten."""
    if not (first.tensors and is_plain_eager()):
        columns = [x.tensors if isinstance(x, Leaves) else [x] * len(first.tensors) for x in rest]
        rows = zip(first.tensors, *columns, strict=True)
        return Leaves([getattr(torch, op)(*row, **constants) for row in rows])
    lists = [x.tensors if isinstance(x, Leaves) else x for x in rest]
    if not reuse:
        return Leaves(getattr(torch, f"_foreach_{op}")(first.tensors, *lists, **constants))
    getattr(torch, f"_foreach_{op}_")(first.tensors, *lists, **constants)
    return first


def add_scaled(a: Leaves, b: Leaves, factor: Scalar, *, reuse: bool = False) -> Leaves:
    """a + factor·b."""
    if not isinstance(factor, Tensor):
        return compute("add", a, b, alpha=factor, reuse=reuse)
    if factor.is_cuda:  # Two launches in all, where broadcasting would take one for each leaf.
        return compute("add", a, b.apply("mul", factor), reuse=reuse)
    return compute("addcmul", a, b, Leaves([factor] * len(a.tensors)), reuse=reuse)


def average_square(average: Leaves, values: Leaves, decay: float) -> Leaves:
    """decay·average + (1 − decay)·values²."""
    return compute("addcmul", average * decay, values, values, value=1 - decay, reuse=True)


def row_norms(tensor: Tensor) -> Tensor:
    """The L2 norm of each slice along the first axis, or of the whole if the rank is 0 or 1.

    The result broadcasts against `tensor`.
    """
    if tensor.ndim <= 1:
        return torch.linalg.vector_norm(tensor)
    return torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim)), keepdim=True)
