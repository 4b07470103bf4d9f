"""One forward pass, in which quicker operations take the place of torch's as the model calls them.

The model's own code runs every time, so its branches, hooks and random draws stay its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.tracing import as_plain_tensors, writes_to
from . import _batch_norm
from ._kernels import laid_out
from ._layers import Convolution, Deferred, Layer, Normalization, on_cpu, resolved

Place = tuple[int, int]

_METADATA = {
    Tensor.dim,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_SUMS = {torch.add: False, Tensor.add: False, Tensor.add_: True}
_ACTIVATIONS: dict[Callable[..., Any], tuple[str, bool]] = {
    F.relu: ("relu", False),
    torch.relu: ("relu", False),
    Tensor.relu: ("relu", False),
    torch.relu_: ("relu", True),
    Tensor.relu_: ("relu", True),
    F.silu: ("silu", False),
}
"""Each one's name, and whether it works in place."""


def convolution(
    kernels: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Convolution | None:
    """A call of `conv2d` as a layer, or None for one that only torch understands."""
    if isinstance(padding, str):
        odd = weight.shape[-1] % 2 and weight.shape[-2] % 2
        if padding != "same" or not odd or stride not in (1, (1, 1)) or dilation not in (1, (1, 1)):
            return None
        padding = weight.shape[-2] // 2, weight.shape[-1] // 2
    if input.ndim != 4 or weight.ndim != 4 or input.shape[1] != weight.shape[1] * groups:
        return None
    return Convolution(
        input, weight, bias, _pair(stride), _pair(padding), _pair(dilation), groups, kernels
    )


def _pair(value: Any) -> tuple[int, ...]:
    return (value[0], value[-1]) if isinstance(value, (tuple, list)) else (value, value)


class Replacing(TorchFunctionMode):
    """Replaces one operation at a time. This compiles, and works under torch.func."""

    def __init__(self, kernels: bool, fixed: bool) -> None:
        super().__init__()
        self.kernels, self.fixed = kernels, fixed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.replace(func, args, kwargs or {})

    def replace(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func is F.conv2d and (layer := convolution(self.kernels, *args, **kwargs)) is not None:
            return self.laid_out(layer).run()
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            return args[0].reshape(*args[1:])  # The model's code may count on the usual layout.
        return func(*args, **kwargs)

    def laid_out(self, layer: Convolution) -> Convolution:
        weight = laid_out(self.constant(layer.weight))
        return Convolution(layer.x, weight, self.constant(layer.bias), *layer[3:])

    def constant(self, tensor: Any) -> Any:
        return tensor.detach() if self.fixed and isinstance(tensor, nn.Parameter) else tensor


class Fusing(Replacing):
    """Also defers each convolution and batch norm by one call, so that the next can join it.

    A convolution takes in a batch norm whose statistics are fixed, a residual and a ReLU. Any other
    batch norm takes in a ReLU, or a SiLU and 2×2 average pooling. A SiLU that follows no such
    batch norm gets one that does nothing. This is for eager code alone.

    Args:
        prepared: Keeps what is made from fixed weights, between passes.
        shared: The places not to defer. A set, and not a frozen one, learns them from this pass.
    """

    def __init__(
        self,
        kernels: bool,
        prepared: WeakIdKeyDictionary | None,
        shared: frozenset[Place] | set[Place],
    ) -> None:
        super().__init__(kernels, prepared is not None)
        self.prepared, self.shared = prepared, shared
        self.calls = 0
        self.pending: Deferred | None = None
        self.made: list[Deferred] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA and args and type(args[0]) is Deferred:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if (result := self._joined(func, args, kwargs)) is not None:
            return result
        if self.pending is not None:  # This call may write to the layer's inputs.
            self.pending.value()
            self.pending = None
        args, kwargs = resolved(args), resolved(kwargs)
        layer: Layer | None = None
        if func is F.conv2d:
            layer = convolution(self.kernels, *args, **kwargs)
            layer = None if layer is None else self.laid_out(layer)
        elif func is F.batch_norm:
            layer = self._normalization(*args, **kwargs)
        elif func is F.silu and not kwargs.get("inplace"):
            layer = self._silu(args[0])
        if layer is None:
            return self.replace(func, args, kwargs)
        self.calls += func is F.conv2d
        return self._deferred(layer, {F.conv2d: 0, F.batch_norm: 3, F.silu: 5}[func])

    def finish(self, result: Any) -> Any:
        """The result of the pass, with every value computed."""
        result = resolved(result)
        if self.pending is not None:
            self.pending.value()
        if isinstance(self.shared, set):
            self.shared.update(each.place for each in self.made if each.uses > 1 or each.hidden)
        return result

    def laid_out(self, layer: Convolution) -> Convolution:
        weight, bias = self._once(layer.weight, [layer.bias], lambda: self._copied(layer))
        return layer._replace(weight=weight, bias=bias)

    def _copied(self, layer: Convolution) -> tuple[Tensor, Tensor | None]:
        weight = self.constant(layer.weight).to(memory_format=torch.channels_last)
        # What is kept must not hold on to its own key.
        return (
            weight.detach() if self.fixed and not weight.requires_grad else weight,
            self.constant(layer.bias),
        )

    def _once(self, weight: Tensor, others: list[Any], make: Callable[[], Any]) -> Any:
        """`make()`, kept for as long as `weight` lives, if the weights are fixed."""
        given = [t for t in (weight, *others) if isinstance(t, Tensor)]
        if self.prepared is None or any(t.grad_fn or t.is_inference() for t in given):
            return make()
        stamp = [(id(t), writes_to(t)) for t in given]
        if (kept := self.prepared.get(weight)) is None or kept[0] != stamp:
            kept = self.prepared[weight] = stamp, make(), others
        return kept[1]

    def _deferred(self, layer: Layer, stage: int, into: Deferred | None = None) -> Tensor:
        """The layer's output, which takes the place of `into` if that is given."""
        place = self.calls, stage
        lowered = torch.is_autocast_enabled(layer.x.device.type)
        final = layer.is_complete or place in self.shared or lowered
        self.pending = None
        if into is not None:
            into.become(layer, place)
        elif not final:
            into = Deferred(layer, place)
            if isinstance(self.shared, set):
                self.made.append(into)
        if into is None:
            return layer.run()
        if final:
            return into.value()
        self.pending = into
        return into

    def _joined(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
        """The call's result, if the pending layer can take the call in."""
        pending = self.pending
        if pending is None or not args or (layer := pending.extend()) is None:
            return None
        first, bare = args[0] is pending, isinstance(layer, Convolution) and layer.residual is None
        joined: Layer | None = None
        if func in _ACTIVATIONS and first and len(args) == 1:
            name, in_place = _ACTIVATIONS[func]
            joined, stage = _activated(layer, name), 4
            in_place = in_place or kwargs.get("inplace", False)
        elif func is F.avg_pool2d and first:
            joined, in_place, stage = _pooled(layer, *args[1:], **kwargs), False, 6
        elif func in _SUMS and bare and len(args) == 2 and not kwargs:
            other, in_place, stage = args[first], _SUMS[func], 2
            if (first or (args[1] is pending and not in_place)) and other is not pending:
                joined = _with_residual(layer, resolved(other))
        elif func is F.batch_norm and first and bare:
            joined, in_place, stage = self._folded(layer, *args[1:], **kwargs), False, 1
        if joined is None:
            return None
        pending.uses += 1
        return self._deferred(joined, stage, pending if in_place else None)

    def _folded(
        self,
        layer: Any,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Convolution | None:
        norm = [running_mean, running_var, weight, bias]
        given = [self.constant(t) for t in (layer.weight, layer.bias, *norm) if t is not None]
        if not self.fixed or training or running_mean is None or running_var is None:
            return None
        if any(type(t) is Deferred or t.requires_grad or t.dtype != layer.x.dtype for t in given):
            return None

        def fold() -> tuple[Tensor, Tensor]:
            scale = (running_var + eps).rsqrt() * (1 if weight is None else weight.detach())
            shift = scale * (-running_mean if layer.bias is None else layer.bias - running_mean)
            kernel = layer.weight * scale.view(-1, 1, 1, 1)
            return kernel, shift if bias is None else shift + bias.detach()

        kernel, shift = self._once(layer.weight, [layer.bias, *norm], fold)
        return layer._replace(weight=kernel, bias=shift)

    def _normalization(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Normalization | None:
        tensors = input, running_mean, running_var, weight, bias
        if not (self.kernels and on_cpu(*tensors) and _batch_norm.suits(*tensors)):
            return None
        if training:
            with torch.no_grad():
                mean, variance = _batch_norm.batch_statistics(*tensors[:3], momentum)
        elif running_mean is None or running_var is None:
            return None
        else:
            mean, variance = running_mean, running_var
        weight, bias = self.constant(weight), self.constant(bias)
        return Normalization(input, weight, bias, mean, variance, eps, training)

    def _silu(self, x: Tensor) -> Normalization | None:
        if not (self.kernels and on_cpu(x) and _batch_norm.suits(x)):
            return None
        mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
        eps = 1e-30  # Not 0, which some releases of torch refuse.
        return Normalization(x, None, None, mean, variance, eps, False, "silu")


def _activated(layer: Layer, name: Any) -> Layer | None:
    if isinstance(layer, Convolution):
        return layer._replace(relu=True) if name == "relu" else None
    return None if layer.activation else layer._replace(activation=name)


def _pooled(
    layer: Layer,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Normalization | None:
    geometry = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding), divisor_override
    if isinstance(layer, Convolution) or geometry != ((2, 2), (2, 2), (0, 0), None):
        return None
    return None if layer.shape[2] % 2 or layer.shape[3] % 2 else layer._replace(pooled=True)


def _with_residual(layer: Any, other: Any) -> Convolution | None:
    if not isinstance(other, Tensor) or other.shape != layer.shape:
        return None
    alike = other.dtype == layer.x.dtype and other.device == layer.x.device
    return layer._replace(residual=other) if alike else None
