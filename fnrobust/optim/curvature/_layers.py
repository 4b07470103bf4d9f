"""Linear and convolution layers as matrices, for Kronecker-factored preconditioning.

The axes are g for a convolution's groups, k for kernel offsets under SUA (otherwise one),
n for examples, t for positions, o for outputs and i for inputs, the bias being the last input.
"""

import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from ...tree.types import Weights
from .capture import Call

Pair = tuple[int, int]


class Window(NamedTuple):
    """How a convolution slides over its input."""

    kernel: Pair
    stride: Pair
    dilation: Pair
    padding: Pair
    mode: str

    def patches(self, x: Tensor, output: torch.Size) -> Tensor:
        """N×(C·kernel)×T: what each position of the output sees of N×C×H×W."""
        sides: list[int] = []
        for axis in (-1, -2):
            reach = (output[axis] - 1) * self.stride[axis]
            reach += (self.kernel[axis] - 1) * self.dilation[axis] + 1
            # Layers with "same" padding work out the amount when they are called.
            extra = max(reach - x.shape[axis] - 2 * self.padding[axis], 0)
            sides += [self.padding[axis] + extra // 2, self.padding[axis] + extra - extra // 2]
        return F.unfold(F.pad(x, sides, self.mode), self.kernel, self.dilation, 0, self.stride)


class Layer(NamedTuple):
    """A layer's parameter names, and the sizes of its axes g, k, o and i."""

    weight: str
    bias: str | None
    window: Window | None
    sua: bool
    groups: int
    offsets: int
    outputs: int
    inputs: int

    def matrix(self, grads: Weights) -> Tensor:
        """The layer's gradient, as gkoi."""
        matrix = grads[self.weight].reshape(self.groups, self.outputs, -1, self.offsets)
        matrix = matrix.permute(0, 3, 1, 2)
        if self.bias is None:
            return matrix
        column = grads[self.bias].reshape(self.groups, 1, self.outputs, 1)
        return torch.cat([matrix, column.expand(-1, self.offsets, -1, -1)], -1)

    def tensors(self, matrix: Tensor, like: Weights) -> Weights:
        """The inverse of `matrix`. Under SUA, the bias is read at the kernel's centre."""
        weight = matrix if self.bias is None else matrix[..., :-1]
        found = {self.weight: weight.permute(0, 2, 3, 1).reshape(like[self.weight].shape)}
        if self.bias is not None:
            height, width = self.window.kernel if self.window and self.sua else (1, 1)
            centre = height // 2 * width + width // 2
            found[self.bias] = matrix[:, centre, :, -1].reshape(-1)
        return found

    def output_grads(self, calls: list[Call]) -> Tensor:
        """The gradients at the output, as gnto. Repeated calls count as more positions."""
        return _join([self._pixels(call.grads) for call in calls], 2)

    def factor_inputs(self, calls: list[Call]) -> Tensor:
        """The vectors whose second moment is the input factor, as g(nt)i."""
        if not self.sua:
            return self.patches(calls).flatten(1, 3)
        pixels = [self._pixels(call.inputs.to(call.grads.dtype)) for call in calls]
        return self._with_ones(_join(pixels, 2).flatten(1, 2))

    def patches(self, calls: list[Call]) -> Tensor:
        """The input that meets the output gradient at each position, as gknti."""
        return _join([self._patches(call) for call in calls], 3)

    def _patches(self, call: Call) -> Tensor:
        x = call.inputs.to(call.grads.dtype)
        if self.window is None:
            return self._with_ones(x)[None, None]
        examples, x = x.shape[0], x.flatten(0, 1)
        if self.sua and self.bias is not None:
            # Under SUA the bias is a channel of ones, which is padded like the others.
            x = F.pad(x.unflatten(1, (self.groups, -1)), (0, 0, 0, 0, 0, 1), value=1).flatten(1, 2)
        columns = self.window.patches(x, call.grads.shape)
        columns = columns.unflatten(1, (self.groups, -1, self.offsets)).unflatten(0, (examples, -1))
        columns = columns.permute(2, 4, 0, 1, 5, 3).flatten(3, 4)
        return columns if self.sua else self._with_ones(columns)

    def _pixels(self, tensor: Tensor) -> Tensor:
        if self.window is None:
            return tensor[None]
        return tensor.unflatten(2, (self.groups, -1)).permute(2, 0, 1, 4, 5, 3).flatten(2, 4)

    def _with_ones(self, vectors: Tensor) -> Tensor:
        return vectors if self.bias is None else F.pad(vectors, (0, 1), value=1)


def find_layers(module: nn.Module, *, sua: bool, max_size: int) -> dict[str, Layer]:
    """The trainable linear and 2-D convolution layers, less those with too large a factor."""
    trainable = {name for name, param in module.named_parameters() if param.requires_grad}
    layers, skipped = {}, []
    for name, layer in module.named_modules():
        prefix = f"{name}." if name else ""
        if not isinstance(layer, (nn.Linear, nn.Conv2d)) or prefix + "weight" not in trainable:
            continue
        bias = prefix + "bias" if prefix + "bias" in trainable else None
        described = _describe(layer, prefix + "weight", bias, sua)
        if max(described.outputs, described.inputs) > max_size:
            skipped.append(name)
        else:
            layers[name] = described
    if not layers:
        raise InputError(
            "The model has no trainable linear or convolution layer to precondition, with factors "
            f"of at most max_size = {max_size} rows."
        )
    if skipped:
        logging.getLogger("fnrobust").warning(
            "These layers are not preconditioned, as a factor would have over %d rows: %s.",
            max_size,
            ", ".join(skipped),
        )
    return layers


def _describe(layer: nn.Linear | nn.Conv2d, weight: str, bias: str | None, sua: bool) -> Layer:
    window, groups, offsets = None, 1, 1
    if isinstance(layer, nn.Conv2d):
        padding = (0, 0) if isinstance(layer.padding, str) else layer.padding
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        window = Window(layer.kernel_size, layer.stride, layer.dilation, padding, mode)  # type: ignore[arg-type]
        groups = layer.groups
        offsets = layer.weight[0, 0].numel() if sua else 1
    inputs = layer.weight[0].numel() // offsets
    return Layer(
        weight=weight,
        bias=bias,
        window=window,
        sua=sua and window is not None,
        groups=groups,
        offsets=offsets,
        outputs=len(layer.weight) // groups,
        inputs=inputs if bias is None else inputs + 1,
    )


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
