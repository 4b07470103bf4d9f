"""Keeping a tree in fixed memory, for donated states and CUDA graphs, and running out of it."""

from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..torch_internals.tracing import foreach
from .types import Tree


def is_out_of_memory(error: BaseException) -> bool:
    signs = "out of memory", "can't allocate memory", "ALLOC_FAILED"
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def overwrite(old: Tree, new: Tree) -> Tree:
    """Write the values of `new` into the memory of `old`, and return `old`.

    A leaf may pass to another place, as when an optimiser keeps the previous weights. Such leaves
    are read before anything is written.
    """
    leaves = zip(tree.leaves(old), tree.leaves(new), strict=True)
    pairs = [(target, value) for target, value in leaves if target is not value]
    if torch.compiler.is_compiling():
        # Addresses are unknown. Inductor fuses a product for free, and wrongly drops a clone.
        values = [value * 1 for _, value in pairs]
        for (target, _), value in zip(pairs, values, strict=True):
            target.copy_(value)
        return old
    pairs = [(target, value) for target, value in pairs if not _is_view_of(value, target)]
    written = {target.data_ptr() for target, _ in pairs}
    # One kernel copies all the tensors of a type, unless some pair differs in layout.
    groups: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for target, value in pairs:
        alike = (target.dtype, target.device, target.stride()) == (
            value.dtype,
            value.device,
            value.stride(),
        )
        value = value.clone() if value.data_ptr() in written else value
        groups.setdefault((target.dtype, target.device, alike), []).append((target, value))
    for group in groups.values():
        foreach("copy_")(*zip(*group, strict=True))
    return old


def with_strides_of(old: Tree, new: Tree) -> Tree:
    """`new`, whose kernels have the strides of those in `old` on their axes of length 1.

    Arithmetic does not keep such strides, as they address nothing. But convolutions choose a
    layout by them, which changes rounding, and compiled code is built again when they change.
    """
    before, (after, build) = tree.leaves(old), tree.flatten(new)
    for i, (a, b) in enumerate(
        zip(before, after, strict=True) if len(before) == len(after) else ()
    ):
        if isinstance(b, Tensor) and b.ndim > 1 and a.shape == b.shape and a.stride() != b.stride():
            axes = zip(b.shape, a.stride(), b.stride(), strict=True)
            if all(length == 1 or ours == theirs for length, ours, theirs in axes):
                after[i] = b.as_strided(b.shape, a.stride())
    return build(after)


def _is_view_of(a: Tensor, b: Tensor) -> bool:
    """Whether they are the same memory, as a leaf is that has passed through `vmap` unchanged."""
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (
        b.data_ptr(),
        b.shape,
        b.stride(),
        b.dtype,
    )
