"""Keeping a tree in fixed memory, for donated states and CUDA graphs."""

import torch

from . import tree
from ._types import Tree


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
    else:
        written = {target.data_ptr() for target, _ in pairs}
        values = [value.clone() if value.data_ptr() in written else value for _, value in pairs]
    for (target, _), value in zip(pairs, values, strict=True):
        target.copy_(value)
    return old
