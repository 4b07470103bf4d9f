"""What layers do differently in a functional model: they draw from keys, and can be watched."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import random
from ...errors import InputError
from ...torch_internals.tracing import is_transformed
from ...tree.types import Key, Tap


class PassOptions(NamedTuple):
    """What a pass is given besides weights and images.

    Attributes:
        features: The name of the layer whose input to keep, or True for the last to be called.
        draws: If parts of the pass will be repeated, it notes here the number of each random draw.
        repeating: This is such a repetition, during the backward pass.
    """

    key: Key | None = None
    tap: Tap | None = None
    features: str | bool = False
    draws: dict[int, int] | None = None
    repeating: bool = False


class PassState:
    """What the layers of one module share during a pass."""

    def __init__(self) -> None:
        self.end()

    def begin(self, options: PassOptions) -> None:
        self.options = options
        self.features: Tensor | None = None
        self._draws_so_far = 0

    def end(self) -> None:
        self.begin(PassOptions())

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Fresh draws, with a stream for each example along the first axis."""
        if self.options.key is None:
            raise TypeError("This model has dropout or stochastic depth: pass `key` to train it.")
        key = random.fold(self.options.key, self._number_of_draw())
        if key.ndim == 0:
            key = random.split(key, shape[0])
        count = torch.Size(shape).numel()
        if count % len(key):  # The tensor has no axis of examples.
            return random.uniform(key[0], shape)
        return random.uniform(key, (count // len(key),)).reshape(shape)

    def _number_of_draw(self) -> int:
        number, draws = self._draws_so_far, self.options.draws
        self._draws_so_far += 1
        if draws is None:
            return number
        # Checkpointing rewinds the global generator, so a token from it tells which draw this is.
        token = int(torch.randint(2**62, (), device="cpu"))
        if self.options.repeating and token not in draws:
            raise InputError("Checkpointing a block with dropout needs preserve_rng_state=True.")
        return draws.setdefault(token, number)


class _Dropout(NamedTuple):
    """A dropout or stochastic-depth layer's settings.

    Attributes:
        axes: How many leading axes get draws of their own, or None for all.
        rescale: What is kept is divided by 1 - p.
    """

    p: float
    axes: int | None
    rescale: bool = True


def wrap_layers(module: nn.Module, state: PassState, *, train: bool) -> None:
    """Give the layers that need it another `forward`, which reads `state`."""
    for name, layer in module.named_modules():
        dropout = _dropout_of(layer)
        if dropout is not None:
            forward = partial(_keyed_dropout, state, train, layer, layer.forward, dropout)
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            forward = partial(_watched, state, name, layer, layer.forward)
        elif not train and type(layer) is nn.BatchNorm2d and layer.affine:
            forward = partial(_inference_batch_norm, layer, layer.forward)
        else:
            continue
        layer.forward = forward


def _dropout_of(layer: Any) -> _Dropout | None:
    if type(layer) is nn.Dropout:
        return _Dropout(layer.p, axes=None)
    if type(layer) in (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d):
        return _Dropout(layer.p, axes=2)
    # Matching by name spares users of neither library the seconds that importing them takes.
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if kind == "timm.layers.drop.DropPath":
        return _Dropout(layer.drop_prob, axes=1, rescale=layer.scale_by_keep)
    if kind == "torchvision.ops.stochastic_depth.StochasticDepth" and layer.mode == "row":
        return _Dropout(layer.p, axes=1)
    return None


def _keyed_dropout(
    state: PassState, train: bool, layer: nn.Module, forward: Any, dropout: _Dropout, input: Tensor
) -> Tensor:
    if not layer.training or dropout.p == 0:
        return input
    if state.options.key is None and not train:  # A randomised defence keeps it on in inference.
        return forward(input)
    drawn = tuple(input.shape[: dropout.axes])
    keep = state.uniform(drawn + (1,) * (input.ndim - len(drawn))) >= dropout.p
    factor = 1 / (1 - dropout.p) if dropout.rescale and dropout.p < 1 else 1.0
    return input * (keep.to(input.dtype) * factor)


def _watched(
    state: PassState, name: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    output = forward(*args, **kwargs)
    tap, features = state.options.tap, state.options.features
    if tap is None and features is False:
        return output
    x = args[0] if args else next(iter(kwargs.values()))
    if features is True or features in (name, name.removeprefix("model.")):
        state.features = x
    return output if tap is None else tap(name, layer, x, output)


def _inference_batch_norm(layer: nn.BatchNorm2d, forward: Any, input: Tensor) -> Tensor:
    """Under eager vmap, torch's takes five passes over the input, and this takes one."""
    if torch.compiler.is_compiling() or not is_transformed() or layer.training:
        return forward(input)
    mean, variance = layer.running_mean, layer.running_var
    if mean is None or variance is None:
        return forward(input)
    scale = layer.weight * (variance + layer.eps).rsqrt()
    shift = layer.bias - mean * scale
    return torch.addcmul(shift[:, None, None], input, scale[:, None, None]).to(input.dtype)
