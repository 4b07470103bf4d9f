"""Dropout and stochastic depth that draw from keys, not from the global generator."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import random
from .._types import Key

Tap = Callable[[str, nn.Module, Tensor, Tensor], Tensor]
"""`tap(name, layer, input, output) -> output`, called at each linear and 2-D convolution layer."""


class Call:
    """What the layers of one module share during one forward pass."""

    def __init__(self) -> None:
        self.key: Key | None = None
        self.draws = 0
        self.tap: Tap | None = None

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Fresh draws, with a stream for each example along the first axis."""
        if self.key is None:
            raise TypeError("This model has dropout or stochastic depth: pass `key` to train it.")
        key = random.fold(self.key, self.draws)
        self.draws += 1
        if key.ndim == 0:
            key = random.split(key, shape[0])
        count = torch.Size(shape).numel()
        if count % len(key):  # The tensor has no axis of examples.
            return random.uniform(key[0], shape)
        return random.uniform(key, (count // len(key),)).reshape(shape)


class KeyedDropout(nn.Module):
    """Zeroes entries with probability `p`, with one draw for all that lie past `axes` axes."""

    def __init__(self, call: Call, p: float, axes: int | None, rescale: bool = True) -> None:
        super().__init__()
        self.call, self.p, self.axes, self.rescale = call, p, axes, rescale

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        drawn = tuple(x.shape[: self.axes])
        keep = self.call.uniform(drawn + (1,) * (x.ndim - len(drawn))) >= self.p
        factor = 1 / (1 - self.p) if self.rescale and self.p < 1 else 1.0
        return x * (keep.to(x.dtype) * factor)


def keyed(layer: nn.Module, call: Call) -> nn.Module | None:
    """The keyed equivalent of a layer, if it has one."""
    if type(layer) is nn.Dropout:
        return KeyedDropout(call, layer.p, None)
    if type(layer) in (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d):
        return KeyedDropout(call, getattr(layer, "p"), 2)  # noqa: B009
    # Matching by name spares users of neither library the seconds that importing them takes.
    kind, settings = f"{type(layer).__module__}.{type(layer).__name__}", vars(layer)
    if kind == "timm.layers.drop.DropPath":
        return KeyedDropout(call, settings["drop_prob"], 1, settings["scale_by_keep"])
    if kind == "torchvision.ops.stochastic_depth.StochasticDepth" and settings["mode"] == "row":
        return KeyedDropout(call, settings["p"], 1)
    return None
