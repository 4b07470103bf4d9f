"""Pure functions over pytrees of tensors, on optree. All of them compile and vmap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import optree
import torch
from torch import Tensor

from ..torch_internals.derivatives import derivative_transforms
from ..torch_internals.tracing import is_plain_eager
from ._leaves import Leaves
from .types import Scalar, Tree

__all__ = [
    "add",
    "all_finite",
    "flatten",
    "leaves",
    "map",
    "named",
    "norm",
    "scale",
    "stack",
    "unstack",
    "value_and_grad",
    "vmap",
    "where",
    "zeros_like",
]


_BUILT_IN = (Tensor, dict, list, tuple, bool)

_OWN_TRANSFORMS = ContextVar("own_transforms", default=0)
"""How many of the active derivative transforms are calls of `value_and_grad`."""


def map(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `function` to corresponding leaves of trees that have one structure."""
    if not torch.compiler.is_compiling():
        return optree.tree_map(function, tree, *rest)
    flat, build = flatten(tree)
    others = [leaves(other) for other in rest]
    return build([function(*row) for row in zip(flat, *others, strict=True)])


def leaves(tree: Tree) -> list[Tensor]:
    """The leaves, with those of a dictionary in the order of its sorted keys."""
    return flatten(tree)[0]


def flatten(tree: Tree) -> tuple[list[Tensor], Callable[[Sequence[Any]], Tree]]:
    """The leaves, and a function that builds the same structure from other leaves."""
    if torch.compiler.is_compiling() and (tree is None or isinstance(tree, _BUILT_IN)):
        return _flatten_traced(tree)
    flat, spec = optree.tree_flatten(tree)
    return flat, lambda new: optree.tree_unflatten(spec, new)


def named(tree: Tree) -> dict[str, Tensor]:
    """The leaves, in order, by their paths, such as `optimizer/0/mean/fc.weight`."""
    paths, flat, _ = optree.tree_flatten_with_accessor(tree)
    return {
        "/".join(str(getattr(entry, "field", entry.entry)) for entry in path): leaf
        for path, leaf in zip(paths, flat, strict=True)
    }


def zeros_like(tree: Tree) -> Tree:
    """A tree of zeros, with the same shapes, types and memory layouts."""
    return map(torch.zeros_like, tree)


def add(a: Tree, b: Tree) -> Tree:
    """a + b, leaf by leaf. This is how updates are applied to parameters."""
    flat, build = flatten(a)
    return build((Leaves(flat) + Leaves(leaves(b))).tensors)


def scale(tree: Tree, factor: Scalar) -> Tree:
    """Every leaf times one number."""
    flat, build = flatten(tree)
    return build(Leaves(flat).apply("mul", factor).tensors)


def norm(tree: Tree) -> Tensor:
    """One L2 norm over all leaves."""
    return torch.linalg.vector_norm(Leaves(leaves(tree)).norms())


def all_finite(tree: Tree) -> Tensor:
    """A 0-d boolean tensor: whether no entry is infinite or NaN."""
    # Zero times a finite number is zero, and times any other is NaN. Unlike the norm of the
    # values themselves, this cannot overflow.
    floats = Leaves([leaf for leaf in leaves(tree) if leaf.is_floating_point()])
    return (floats * 0.0).norms().isfinite().all()


def where(condition: Tensor, a: Tree, b: Tree) -> Tree:
    """`a` if the 0-d `condition` holds and `b` if not, without reading it on the host."""
    return map(lambda x, y: x if x is y else torch.where(condition, x, y), a, b)


def stack(trees: Sequence[Tree]) -> Tree:
    """One tree whose leaves have a new first axis, for `vmap`."""
    return map(lambda *members: torch.stack(members), *trees)


def unstack(tree: Tree) -> list[Tree]:
    """The inverse of `stack`. The results are views."""
    flat, build = flatten(tree)
    return [build(member) for member in zip(*(leaf.unbind() for leaf in flat), strict=True)]


def vmap(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`torch.func.vmap` over the first axis of every argument, for trees that may hold None."""

    def mapped(*args: Tree) -> Tree:
        flat, build = flatten(args)
        run, rebuild = _with_flat_result(lambda inner: function(*build(inner)))
        return rebuild(torch.func.vmap(run, randomness="different")(flat))

    return mapped


def value_and_grad(
    function: Callable[[Tree], tuple[Tensor, Tree]], at: Tree
) -> tuple[Tensor, Tree, Tree]:
    """Evaluate `function(at) -> (value, aux)`, and differentiate the sum of `value`.

    Unlike `torch.func.grad`, this frees each activation as soon as the backward pass has used
    it, so it needs no more memory than an ordinary loop. It also works under `torch.no_grad()`.

    Returns:
        The value, `aux` and the gradient, which is shaped like `at`. None carries a graph, except
        inside an uncompiled `torch.func.grad`, `vjp` or `jvp`, which can differentiate all three.
    """
    if is_plain_eager():
        return _by_autograd(function, at)
    return _by_vjp(function, at)


def _by_autograd(function: Callable[[Tree], Tree], at: Tree) -> tuple[Tensor, Tree, Tree]:
    """Plain autograd costs less for each operation than torch.func, and accepts more.

    That is compiled callees, activation checkpointing and old-style autograd functions.
    """
    flat, build = flatten(at)
    inputs = [leaf.detach().requires_grad_() for leaf in flat]
    with torch.enable_grad():
        value, aux = function(build(inputs))
    if value.requires_grad:
        grads = torch.autograd.grad(value, inputs, torch.ones_like(value), materialize_grads=True)
    else:
        grads = tuple(zeros_like(flat))
    aux = map(lambda leaf: leaf.detach() if leaf.requires_grad else leaf, aux)
    return value.detach(), aux, build(grads)


def _by_vjp(function: Callable[[Tree], Tree], at: Tree) -> tuple[Tensor, Tree, Tree]:
    """For compiled or transformed code. It keeps a graph only if a caller differentiates it."""
    flat, build = flatten(at)
    run, rebuild = _with_flat_result(lambda inner: function(build(inner)))

    def value_and_rest(inner: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        outputs = run(inner)
        return outputs[0], outputs[1:]

    if torch.compiler.is_compiling():
        keep_graph = False
        value, pull_back, rest = torch.func.vjp(value_and_rest, flat, has_aux=True)  # type: ignore[misc]
    else:
        keep_graph = derivative_transforms() > _OWN_TRANSFORMS.get()
        token = _OWN_TRANSFORMS.set(_OWN_TRANSFORMS.get() + 1)
        try:
            value, pull_back, rest = torch.func.vjp(value_and_rest, flat, has_aux=True)  # type: ignore[misc]
        finally:
            _OWN_TRANSFORMS.reset(token)
    (grads,) = pull_back(torch.ones_like(value), retain_graph=keep_graph, create_graph=keep_graph)
    value, aux = rebuild([leaf if keep_graph else leaf.detach() for leaf in (value, *rest)])
    return value, aux, build(grads)


def _with_flat_result(
    function: Callable[[list[Tensor]], Tree],
) -> tuple[Callable[[list[Tensor]], list[Tensor]], Callable[[Sequence[Tensor]], Tree]]:
    """Let a result pass through torch.func, which takes None for a leaf and rejects it."""
    builders = []

    def run(inputs: list[Tensor]) -> list[Tensor]:
        flat, build = flatten(function(inputs))
        builders.append(build)
        return flat

    return run, lambda flat: builders[-1](flat)


def _flatten_traced(tree: Tree) -> tuple[list[Tensor], Callable[[Sequence[Any]], Tree]]:
    """`flatten` for built-in containers. The compiler traces optree slowly, and fails on some."""
    if tree is None:
        return [], lambda new: None
    if isinstance(tree, (Tensor, bool)):
        return [tree], lambda new: new[0]  # type: ignore[list-item]
    keys = sorted(tree) if isinstance(tree, dict) else range(len(tree))
    children = [tree[key] for key in keys]

    def assemble(new_children: list[Any]) -> Tree:
        if isinstance(tree, dict):
            by_key = dict(zip(keys, new_children, strict=True))
            return {key: by_key[key] for key in tree}
        is_named = hasattr(tree, "_fields")
        return type(tree)(*new_children) if is_named else type(tree)(new_children)

    if all(isinstance(child, Tensor) for child in children):  # The usual case traces quickly.
        return children, lambda new: assemble(list(new))
    subtrees = [flatten(child) for child in children]

    def build(new: Sequence[Any]) -> Tree:
        new_children, start = [], 0
        for child_leaves, build_child in subtrees:
            new_children.append(build_child(new[start : start + len(child_leaves)]))
            start += len(child_leaves)
        return assemble(new_children)

    return [leaf for child_leaves, _ in subtrees for leaf in child_leaves], build
