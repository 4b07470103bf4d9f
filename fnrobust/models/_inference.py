"""A quicker form of a module whose weights will not change, for many passes in inference mode."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from .. import tree
from ._stem import Stem


def for_inference(module: nn.Module, x: Tensor) -> nn.Module:
    """A frozen copy: batch norm folded, in channels-last layout, with a quicker first layer.

    Each change is kept only if the logits and the gradient for the images `x` stay the same.
    """
    best = copy.deepcopy(module).requires_grad_(False)
    expected = _response(best, x)
    for change in (_fold, _channels_last, _quick_stem):
        try:
            candidate = change(copy.deepcopy(best), x)
            found = _response(candidate, x)
        except RuntimeError:  # A model may call `view`, which assumes the usual layout.
            continue
        pairs = zip(expected, found, (1e-3, 5e-2), strict=True)
        if all((a - b).norm() <= tolerance * a.norm() for a, b, tolerance in pairs):
            best = candidate
    return best


def _response(module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    def first_logit(z: Tensor) -> tuple[Tensor, Tensor]:
        logits = module(z)
        return logits[:, 0], logits

    return tree.value_and_grad(first_logit, x)[1:]


def _channels_last(module: nn.Module, x: Tensor) -> nn.Module:
    return module.to(memory_format=torch.channels_last)


def _quick_stem(module: nn.Module, x: Tensor) -> nn.Module:
    for layer in module.modules() if x.is_cpu else ():
        if type(layer) is nn.Conv2d and Stem.suits(layer):
            layer.__class__ = Stem
    return module


class _Uses(TorchFunctionMode):
    """Counts the operations that compute from each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()
        self.seen: list[Tensor] = []  # Alive, so that no identity is used twice.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree.leaves(result)):
            inputs = [leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            self.seen += inputs
            self.counts.update(map(id, inputs))
        return result


def _fold(module: nn.Module, x: Tensor) -> nn.Module:
    """Fold each batch norm that is the only reader of a convolution's output."""
    calls: list[tuple[Any, Tensor, Tensor]] = []
    layers = [m for m in module.modules() if type(m) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [m.register_forward_hook(lambda m, i, o: calls.append((m, i[0], o))) for m in layers]
    with torch.no_grad(), _Uses() as uses:
        module(x[:1])
    for hook in hooks:
        hook.remove()
    times = Counter(layer for layer, _, _ in calls)
    makers = {id(output): layer for layer, _, output in calls if type(layer) is nn.Conv2d}
    for norm, given, _ in calls:
        conv = makers.get(id(given))
        if type(norm) is not nn.BatchNorm2d or conv is None or norm.running_mean is None:
            continue
        if times[conv] == times[norm] == uses.counts[id(given)] == 1:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
            norm.__class__ = nn.Identity  # type: ignore[assignment]
    return module.requires_grad_(False)
