"""Which layers hold their running statistics in training, as they do in inference."""

import re
from functools import partial

from torch import nn

from ..errors import InputError

_RUNNING = re.compile(r"running_\w+|\w*_u")
"""The buffers that training moves: a norm's statistics, and spectral norm's singular vector."""

_UPDATES = "updates_frozen_statistics"
"""The attribute that marks a network whose frozen layers follow the training mode."""


def frozen_norms(module: nn.Module) -> list[str]:
    """The names of the layers that keep running statistics, and are frozen."""
    layers = dict(module.named_modules())
    if any(_UPDATES in vars(layer) for layer in layers.values()):
        return []
    found, follows_frozen = [], True
    for name, layer in layers.items():
        if _has_statistics(layer) and _is_frozen(name, layers, follows_frozen):
            found.append(name)
        own = _requires_grad(layer, name, recurse=False)
        if own:
            follows_frozen = not any(own)
    return found


def hold_statistics(network: nn.Module) -> None:
    """Keep all such layers in inference mode, whether they are frozen or not."""
    layers = [layer for layer in network.modules() if _has_statistics(layer)]
    if not layers:
        raise InputError("There are no statistics to freeze: the model has no batch norm.")
    for layer in layers:
        # On the instance, so that no later `.train()` of the network undoes it.
        vars(layer).update(train=partial(_stay_in_inference, layer), training=False)


def update_frozen_statistics(network: nn.Module) -> None:
    """Let frozen layers follow the training mode as the others do."""
    vars(network)[_UPDATES] = True


def _has_statistics(layer: nn.Module) -> bool:
    return any(_RUNNING.fullmatch(name) for name, _ in layer.named_buffers(recurse=False))


def _is_frozen(name: str, layers: dict[str, nn.Module], follows_frozen: bool) -> bool:
    """A layer with no weights goes by the block that it is in, or else by the layer before it."""
    own = _requires_grad(layers[name], name, recurse=True)
    if own:
        return not any(own)
    while name:
        name = name.rpartition(".")[0]
        in_block = _requires_grad(layers[name], name, recurse=True)
        if in_block:
            is_mixed = len(in_block) == 2
            return follows_frozen if is_mixed else not any(in_block)
    return False


def _requires_grad(layer: nn.Module, name: str, *, recurse: bool) -> set[bool]:
    """The values of `requires_grad` among a layer's weights. Adapters leave a layer frozen."""
    weights = layer.named_parameters(name, recurse=recurse)
    return {weight.requires_grad for path, weight in weights if ".lora_" not in path}


def _stay_in_inference(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode).training = False
    return layer
