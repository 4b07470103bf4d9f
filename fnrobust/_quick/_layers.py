"""Calls of a convolution or of batch norm as values, which later calls can extend."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._torch.tracing import writes_to
from . import _stem, _winograd
from ._batch_norm import Normalize, output_shape


class Convolution(NamedTuple):
    """relu(conv2d(x, weight, bias, …) + residual). `kernels` allows the tuned one."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    kernels: bool
    residual: Tensor | None = None
    relu: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        geometry = self.x.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation
        sides = [
            (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(*geometry, strict=True)
        ]
        return self.x.shape[0], self.weight.shape[0], *sides

    @property
    def is_complete(self) -> bool:
        """Whether no later call could join it."""
        return self.relu

    @property
    def is_dense(self) -> bool:
        """Whether it is one of the plain kind, in float32 on a CPU."""
        return (
            self.groups == 1 and self.dilation == (1, 1) and on_cpu(self.x, self.weight, self.bias)
        )

    @property
    def suits_winograd(self) -> bool:
        even = self.padding == (1, 1) and self.stride[0] == self.stride[1]
        return even and self.is_dense and _winograd.suits(self.x, self.weight, self.stride[0])

    def run(self) -> Tensor:
        x, weight, bias, stride, padding, dilation, groups, kernels, residual, relu = self
        if kernels and self.suits_winograd:
            return _winograd.conv3x3(x, weight, stride[0], bias, residual, relu)
        if self.is_dense and _stem.suits(x, weight, bias):
            y = _stem.stem(x, weight, bias, stride, padding)
        else:
            y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y


class Normalization(NamedTuple):
    """avg_pool2d(activation(batch_norm(x, …)), 2), where x has even sides if it is `pooled`.

    `own` says that the statistics are x's, and so depend on it.
    """

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float
    own: bool
    activation: Literal["relu", "silu"] | None = None
    pooled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return output_shape(self.x, self.pooled)

    @property
    def is_complete(self) -> bool:
        return self.pooled or self.activation == "relu"

    def run(self) -> Tensor:
        return Normalize.apply(*self)


Layer = Convolution | Normalization


def on_cpu(*tensors: Tensor | None) -> bool:
    """Whether these are float32 on a CPU, and autocast would leave them so."""
    plain = all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in tensors)
    return plain and not torch.is_autocast_enabled("cpu")


class Deferred(Tensor):
    """Stands for a layer's output, which is computed when something first needs its values.

    Attributes:
        place: Says which call of a forward pass this is, and is the same in every pass.
        uses: How often the layer was run or extended. More than once is wasted work.
        hidden: It was read where autograd could not see, as in a custom `autograd.Function`.
    """

    layer: Layer | None
    result: Tensor | None
    place: tuple[int, int]
    uses: int
    hidden: bool
    _versions: list[int]
    _recording: bool

    @staticmethod
    def __new__(cls, layer: Layer, place: tuple[int, int]) -> Deferred:
        like = layer.x
        return Tensor._make_wrapper_subclass(cls, layer.shape, dtype=like.dtype, device=like.device)

    def __init__(self, layer: Layer, place: tuple[int, int]) -> None:
        self.become(layer, place)

    def become(self, layer: Layer, place: tuple[int, int]) -> None:
        self.layer, self.place, self.result, self.uses, self.hidden = layer, place, None, 0, False
        self._versions, self._recording = _versions(layer), torch.is_grad_enabled()

    def extend(self) -> Layer | None:
        """The layer, for a call that can take it in. None once it is too late for that."""
        alike = self._recording == torch.is_grad_enabled() and self.layer is not None
        return self.layer if alike and self._versions == _versions(self.layer) else None

    def value(self) -> Tensor:
        self.hidden |= self._recording and not torch.is_grad_enabled()
        if self.layer is not None:
            if self._versions != _versions(self.layer):
                raise RuntimeError("A layer's input was changed in place before the layer had run.")
            kind = self.layer.x.device.type
            # Nothing is deferred under autocast, but it may have begun since.
            exact = (
                torch.autocast(kind, enabled=False)
                if torch.is_autocast_enabled(kind)
                else nullcontext()
            )
            with torch.set_grad_enabled(self._recording), exact:
                self.result, self.layer, self.uses = self.layer.run(), None, self.uses + 1
        assert self.result is not None
        return self.result

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*resolved(args), **resolved(kwargs or {}))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def resolved(value: Any) -> Any:
    """`value`, with a tensor in place of each `Deferred` that it holds in built-in containers."""
    if type(value) is Deferred:
        return value.value()
    if type(value) in (tuple, list):
        return type(value)([resolved(each) for each in value])
    if type(value) is dict:
        return {name: resolved(each) for name, each in value.items()}
    return value


def _versions(layer: Any) -> list[int]:
    return [writes_to(t) for t in layer if isinstance(t, Tensor) and not t.is_inference()]
