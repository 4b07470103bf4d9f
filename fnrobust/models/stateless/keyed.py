"""What layers do differently in a functional model: they draw from keys, and can be watched."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import random
from ...errors import InputError
from ...torch_internals.tracing import is_plain_eager
from ...tree.types import Key

Tap = Callable[[str, nn.Module, Tensor, Tensor], Tensor]
"""`tap(name, layer, input, output) -> output`, called at each linear and 2-D convolution layer."""


class Call:
    """What the layers of one module share during one forward pass.

    Attributes:
        watched: The layer whose input to keep in `features`, or True for the last to be called.
        numbers: If parts of the pass will be repeated, the number of each draw by its token.
    """

    def __init__(self) -> None:
        self.begin()

    def begin(
        self,
        key: Key | None = None,
        tap: Tap | None = None,
        watched: str | bool = False,
        numbers: dict[int, int] | None = None,
        repeating: bool = False,
    ) -> None:
        self.key, self.tap, self.watched = key, tap, watched
        self.numbers, self.repeating = numbers, repeating
        self.draws = 0
        self.features: Tensor | None = None

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Fresh draws, with a stream for each example along the first axis."""
        if self.key is None:
            raise TypeError("This model has dropout or stochastic depth: pass `key` to train it.")
        key = random.fold(self.key, self._number())
        if key.ndim == 0:
            key = random.split(key, shape[0])
        count = torch.Size(shape).numel()
        if count % len(key):  # The tensor has no axis of examples.
            return random.uniform(key[0], shape)
        return random.uniform(key, (count // len(key),)).reshape(shape)

    def _number(self) -> int:
        self.draws += 1
        if self.numbers is None:
            return self.draws - 1
        # Checkpointing rewinds the global generator, so a token from it tells which draw this is.
        token = int(torch.randint(2**62, (), device="cpu"))
        if self.repeating and token not in self.numbers:
            raise InputError("Checkpointing a block with dropout needs preserve_rng_state=True.")
        return self.numbers.setdefault(token, self.draws - 1)


def reroute(module: nn.Module, call: Call, *, train: bool) -> None:
    """Give the layers that need it another `forward`, which reads `call`."""
    for path, layer in module.named_modules():
        if (dropout := _dropout_of(layer)) is not None:
            forward = partial(_dropped, call, train, layer, layer.forward, *dropout)
        elif isinstance(layer, (nn.Linear, nn.Conv2d)):
            forward = partial(_tapped, call, path, layer, layer.forward)
        elif not train and type(layer) is nn.BatchNorm2d and layer.affine:
            forward = partial(_normalized, layer, layer.forward)
        else:
            continue
        layer.forward = forward


def _dropout_of(layer: nn.Module) -> tuple[float, int | None, bool] | None:
    """The probability, the axes that get draws of their own, and whether the rest is scaled up."""
    if type(layer) is nn.Dropout:
        return layer.p, None, True
    if type(layer) in (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d):
        return getattr(layer, "p"), 2, True  # noqa: B009
    # Matching by name spares users of neither library the seconds that importing them takes.
    kind, settings = f"{type(layer).__module__}.{type(layer).__name__}", vars(layer)
    if kind == "timm.layers.drop.DropPath":
        return settings["drop_prob"], 1, settings["scale_by_keep"]
    if kind == "torchvision.ops.stochastic_depth.StochasticDepth" and settings["mode"] == "row":
        return settings["p"], 1, True
    return None


def _dropped(
    call: Call,
    train: bool,
    layer: nn.Module,
    forward: Any,
    p: float,
    axes: int | None,
    rescale: bool,
    input: Tensor,
) -> Tensor:
    if not layer.training or p == 0:
        return input
    if call.key is None and not train:  # A randomised defence keeps its dropout on in inference.
        return forward(input)
    drawn = tuple(input.shape[:axes])
    keep = call.uniform(drawn + (1,) * (input.ndim - len(drawn))) >= p
    factor = 1 / (1 - p) if rescale and p < 1 else 1.0
    return input * (keep.to(input.dtype) * factor)


def _tapped(
    call: Call, name: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    output = forward(*args, **kwargs)
    if call.tap is None and call.watched is False:
        return output
    x = args[0] if args else next(iter(kwargs.values()))
    if call.watched is True or call.watched in (name, name.removeprefix("model.")):
        call.features = x
    return output if call.tap is None else call.tap(name, layer, x, output)


def _normalized(layer: nn.BatchNorm2d, forward: Any, input: Tensor) -> Tensor:
    """Batch norm in inference. Under eager vmap, torch's takes five passes over it, not one."""
    if torch.compiler.is_compiling() or is_plain_eager() or layer.training:
        return forward(input)
    mean, variance = layer.running_mean, layer.running_var
    if mean is None or variance is None:
        return forward(input)
    scale = layer.weight * (variance + layer.eps).rsqrt()
    shift = layer.bias - mean * scale
    return torch.addcmul(shift[:, None, None], input, scale[:, None, None]).to(input.dtype)
