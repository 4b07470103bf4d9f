"""Keeping a tree in fixed memory, for donated states and CUDA graphs."""

from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..torch_internals.tracing import foreach
from .types import Tree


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
    pairs = [(target, value) for target, value in pairs if not _is_same_memory(target, value)]
    written = {target.data_ptr() for target, _ in pairs}
    # One kernel copies all the tensors of a type, unless some pair differs in layout.
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for target, value in pairs:
        group = target.dtype, target.device, _layout(target) == _layout(value)
        targets, sources = groups.setdefault(group, ([], []))
        targets.append(target)
        sources.append(value.clone() if value.data_ptr() in written else value)
    for targets, sources in groups.values():
        foreach("copy_")(targets, sources)
    return old


def with_strides_of(old: Tree, new: Tree) -> Tree:
    """`new`, whose kernels have the strides of those in `old` on their axes of length 1.

    Arithmetic does not keep such strides, as they address nothing. But convolutions choose a
    layout by them, which changes rounding, and compiled code is built again when they change.
    """
    old_leaves = tree.leaves(old)
    new_leaves, build = tree.flatten(new)
    if len(old_leaves) != len(new_leaves):
        return new
    return build([_restrided(a, b) for a, b in zip(old_leaves, new_leaves, strict=True)])


def _restrided(old: Tensor, new: Tensor) -> Tensor:
    if not isinstance(new, Tensor) or new.ndim < 2:
        return new
    if old.stride() == new.stride() or old.shape != new.shape:
        return new
    axes = zip(new.shape, old.stride(), new.stride(), strict=True)
    if all(length == 1 or before == after for length, before, after in axes):
        return new.as_strided(new.shape, old.stride())
    return new


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.stride()


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    """As a leaf is that has passed through `vmap` unchanged."""
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and _layout(a) == _layout(b)
