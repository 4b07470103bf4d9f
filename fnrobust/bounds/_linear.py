"""The rules of linear operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from ..torch_internals.tracing import is_plain_eager
from ._interval import Interval
from ._rule import ROUNDOFF, Entrywise, Linear, Shape, Sliding, unless_overflowing


class Dense(Linear):
    """A linear layer, on the last axis."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.offset = weight, bias

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        return F.linear(inputs[0], entries(self.weight))

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        return (rows @ self.weight,)


class Convolution(Linear):
    """A 2-D convolution. `extra` is further padding at the bottom and on the right."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        extra: Sequence[int] = (0, 0),
    ) -> None:
        self.weight, self.bias = weight, bias
        self.offset = None if bias is None else bias[:, None, None]
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.extra = groups, extra

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], self.weight, self.bias)

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], entries(self.weight), None)

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        channels, height, width = sources[0]
        # On a CPU, dense products with rows that are mostly 0 would take most of a proof's time.
        if rows.device.type == "cpu" and not torch.is_grad_enabled() and is_plain_eager():
            is_used = rows.abs().amax(1) != 0
            if is_used.sum() < is_used.numel() / 4:
                return (self._transposed_at(is_used, rows, sources[0]),)
        padded = (len(rows), channels, height + self.extra[0], width + self.extra[1])
        settings = self.stride, self.padding, self.dilation, self.groups
        result = conv2d_input(padded, self.weight, rows, *settings)
        return (result[..., :height, :width],)

    def _transposed_at(self, is_used: Tensor, rows: Tensor, source: Shape) -> Tensor:
        """`transposed` for rows that are 0 but at some positions, each of which gives one patch."""
        row, y, x = is_used.nonzero().unbind(1)
        used = rows[row, :, y, x].unflatten(1, (self.groups, -1))
        patches = torch.einsum(
            "pgo,goihw->pgihw", used, self.weight.unflatten(0, (self.groups, -1))
        )

        (channels, height, width), (top, left) = source, self.padding
        padded = channels, height + 2 * top + self.extra[0], width + 2 * left + self.extra[1]
        places = torch.arange(math.prod(padded)).reshape(padded)
        first_patch = places[:, :: self.dilation[0], :: self.dilation[1]]
        first_patch = first_patch[:, : self.weight.shape[2], : self.weight.shape[3]]
        corners = row * places.numel() + places[0, y * self.stride[0], x * self.stride[1]]
        result = rows.new_zeros(len(rows), *padded)
        targets = corners[:, None] + first_patch.flatten()
        result.view(-1).index_add_(0, targets.flatten(), patches.flatten())
        return result[..., top : top + height, left : left + width].contiguous()

    def sliding(self) -> Sliding | None:
        pads = [self.padding[side] + self.extra[side] for side in (0, 1)]
        spans = [self.dilation[side] * (self.weight.shape[2 + side] - 1) for side in (0, 1)]
        windows_meet_map = pads[0] <= spans[0] and pads[1] <= spans[1]
        is_usual = windows_meet_map and self.stride[0] == self.stride[1]
        return Sliding(self.stride[0], max(pads)) if is_usual else None

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if any(self.extra):
            x = F.pad(x, (0, self.extra[1], 0, self.extra[0]))
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class Scale(Linear):
    """`factor * x + offset`, with constants that broadcast."""

    offset: Tensor
    roundings: ClassVar[int] = 3  # A Python number becomes a float32, an inverse and a product.

    def __init__(self, factor: Tensor, offset: Tensor) -> None:
        self.factor, self.offset = factor, offset

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.addcmul(self.offset, inputs[0], self.factor)

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        return inputs[0] * entries(self.factor)

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        return (_unbroadcast(rows * self.factor, sources[0]),)

    def one_to_one(self, source: Shape, shape: Shape) -> bool:
        return source == shape

    def sliding(self) -> Sliding | None:
        places = math.prod([*self.factor.shape[-2:], *self.offset.shape[-2:]])
        return Sliding() if places == 1 else None


class BatchNorm(Scale):
    """Batch norm with given statistics, in which it is differentiable. All broadcast against x."""

    roundings: ClassVar[int] = 12  # A GPU's inverse square root alone may count for four.

    def __init__(
        self, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> None:
        self.bias, self.mean = bias, mean
        factor = weight * (variance + eps).rsqrt()
        super().__init__(factor, bias - mean * factor)

    def offset_size(self) -> Tensor:
        return self.bias.abs() + (self.mean * self.factor).abs()


class Sum(Linear):
    """`a + factor * b`, where both depend on the image."""

    roundings: ClassVar[int] = 2

    def __init__(self, factor: Tensor) -> None:
        self.factor, self.offset = factor, None

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        return torch.addcmul(inputs[0], inputs[1], entries(self.factor))

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        return _unbroadcast(rows, sources[0]), _unbroadcast(rows * self.factor, sources[1])

    def sliding(self) -> Sliding | None:
        return Sliding()


class Pooling(Linear):
    """A matrix (inputs × outputs) along each of some axes, as in averages and sums.

    Args:
        dropped: Axes that come out with length 1 and are removed, in rising order.
    """

    roundings: ClassVar[int] = 6  # For each of three axes, an inverse and a product.

    def __init__(self, matrices: dict[int, Tensor], dropped: Sequence[int] = ()) -> None:
        self.matrices, self.dropped, self.offset = matrices, tuple(dropped), None

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        for axis, matrix in self.matrices.items():
            x = (x.movedim(axis, -1) @ entries(matrix)).movedim(-1, axis)
        return x.squeeze(self.dropped)

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        for axis in self.dropped:
            rows = rows.unsqueeze(axis)
        for axis, matrix in self.matrices.items():
            rows = (rows.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
        return (rows,)


class Reshape(Linear):
    """The same entries in the same order."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.offset = shape, None

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(-1, *self.shape)

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        return (rows.reshape(-1, *sources[0]),)

    def slack(self, inputs: Sequence[Interval], output: Interval) -> Tensor | None:
        return None

    def one_to_one(self, source: Shape, shape: Shape) -> bool:
        return True


class Softmax(Reshape):
    """A final softmax or log-softmax, `function`, which is left out since it keeps the order.

    Its rounding could make a tie of two logits that are close, so it still has slack.
    """

    def __init__(self, shape: Shape, function: Entrywise) -> None:
        super().__init__(shape)
        self.function = function

    def slack(self, inputs: Sequence[Interval], output: Interval) -> Tensor | None:
        size = output.magnitude.amax(1, keepdim=True) + math.log(self.shape[0]) + 1
        return unless_overflowing(16 * ROUNDOFF * size, size).expand_as(output.centre)


class Gather(Linear):
    """Entries of the inputs in other places, as in permuting, slicing, padding and concatenating.

    Args:
        index: For each output, which entry it is of all the inputs in a row, counting from 1.
            Where it is 0, the output is the constant in `offset`.
        repeats: Whether any entry is used twice.
    """

    def __init__(self, index: Tensor, offset: Tensor | None, repeats: bool) -> None:
        self.index, self.offset, self.repeats = index, offset, repeats

    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        flat = [x.reshape(x.shape[0], -1) for x in inputs]
        source = torch.cat([torch.zeros_like(flat[0][:, :1]), *flat], 1)
        return source.index_select(1, self.index.flatten()).reshape(-1, *self.index.shape)

    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        sizes = [1, *(math.prod(shape) for shape in sources)]
        zeros = rows.new_zeros(rows.shape[0], sum(sizes))
        summed = zeros.index_add(1, self.index.flatten(), rows.reshape(rows.shape[0], -1))
        parts = summed.split(sizes, 1)[1:]
        return tuple(part.reshape(-1, *shape) for part, shape in zip(parts, sources, strict=True))

    def slack(self, inputs: Sequence[Interval], output: Interval) -> Tensor | None:
        if self.offset is None:
            return None
        return ROUNDOFF * self.offset.abs().expand_as(output.centre)  # It may be a Python number.

    def one_to_one(self, source: Shape, shape: Shape) -> bool:
        return not self.repeats


def _unbroadcast(rows: Tensor, source: Shape) -> Tensor:
    return rows.sum_to_size(rows.shape[0], *source)
