"""The live and the averaged weights of a state, and the model that one of them gives."""

import torch
from torch import Tensor

from ... import tree
from ...speed.precision import autocast, widen
from ...training import State
from ...tree.types import Weights
from .._setup import Setup
from ..experiment import Logits

Tensors = tuple[Weights, Weights]
"""A model's parameters and its buffers."""


def weights_of(state: State) -> dict[str, Tensors]:
    """A state's "live" weights, and its "ema" weights if it has them."""
    weights = {"live": (state.params, state.buffers)}
    if state.ema is not None:
        weights["ema"] = (state.ema[0], state.ema[1])
    return weights


def on_device(setup: Setup, tensors: Tensors) -> Tensors:
    return tree.map(lambda tensor: tensor.to(setup.world.device), tensors)


def logits_of(
    setup: Setup, tensors: Tensors, *, flip: bool, dtype: torch.dtype | None = None
) -> Logits:
    """The model in inference mode. With `flip`, it averages over each image and its mirror."""

    def logits(x: Tensor) -> Tensor:
        with autocast(dtype, x):
            outputs, _ = setup.model.apply(*tensors, x)
            return widen(outputs)

    def with_mirror(x: Tensor) -> Tensor:
        return (logits(x) + logits(x.flip(-1))) / 2

    return with_mirror if flip else logits
