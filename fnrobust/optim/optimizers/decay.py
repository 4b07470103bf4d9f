"""Weight decay, and which parameters get it."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ... import tree
from ...errors import InputError, unknown
from ...torch_internals.tracing import BatchNorm
from ...tree import Leaves, Scalar, Tree
from ...tree.types import Weights
from .._arithmetic import add_scaled

_KINDS = ("none", "rank", "name", "timm", "batch-norm")


def decay_mask(
    params: Weights,
    kind: str,
    *,
    names: Sequence[str] = ("bn", ".bias"),
    module: nn.Module | None = None,
) -> dict[str, bool]:
    """Whether each parameter is decayed, for an optimiser's `mask`.

    Args:
        kind: What is exempt. "none": nothing. "rank": biases, and tensors of rank 0 or 1.
            "name": those whose full name contains one of `names`. "timm": as "rank", and
            those that the model lists in `no_weight_decay()`, such as a class token.
            "batch-norm": the scales and shifts of batch-norm layers.
        module: The module that `params` came from. The last two kinds need it.
    """
    if kind not in _KINDS:
        raise unknown("decay mask", kind, _KINDS)
    if module is None and kind in ("timm", "batch-norm"):
        raise InputError(f"The decay mask {kind!r} needs the model: pass it as `module`.")
    patterns = [] if module is None else _exempt_patterns(module, kind)

    def exempt(name: str, param: Tensor) -> bool:
        if kind == "name":
            return any(part in name for part in names)
        if kind in ("rank", "timm") and (param.ndim <= 1 or name.endswith(".bias")):
            return True
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    return {name: not exempt(name, param) for name, param in params.items()}


def _exempt_patterns(module: nn.Module, kind: str) -> list[str]:
    """The names, which may have wildcards, that the module's layers exempt under this kind."""
    patterns = []
    for path, layer in module.named_modules():
        prefix = f"{path}." if path else ""
        list_exempt = getattr(layer, "no_weight_decay", None)
        if kind == "timm" and callable(list_exempt):
            patterns += [prefix + name for name in list_exempt()]
        if kind == "batch-norm" and isinstance(layer, BatchNorm):
            patterns += [prefix + "weight", prefix + "bias"]
    return patterns


def is_zero(setting: Scalar) -> bool:
    """Whether a setting is known to be zero without reading a tensor."""
    return not isinstance(setting, Tensor) and setting == 0


def decayed(params: Tree, mask: Tree) -> list[bool]:
    """The mask in the order of the leaves. Without one, all are decayed."""
    if mask is None:
        return [True] * len(tree.leaves(params))
    matched = tree.map(lambda _, wanted: wanted, params, mask)  # This checks the mask's structure.
    return tree.leaves(matched)  # type: ignore[return-value]


def add_decay(
    values: Leaves, params: Tree, factor: Scalar, mask: Tree, *, reuse: bool = False
) -> Leaves:
    """values + factor·params, on the leaves that the mask selects."""
    if is_zero(factor):
        return values
    weights, result = tree.leaves(params), list(values.tensors)
    chosen = [i for i, wanted in enumerate(decayed(params, mask)) if wanted]
    sums = add_scaled(
        Leaves([result[i] for i in chosen]),
        Leaves([weights[i] for i in chosen]),
        factor,
        reuse=reuse,
    )
    for i, leaf in zip(chosen, sums.tensors, strict=True):
        result[i] = leaf
    return Leaves(result)
