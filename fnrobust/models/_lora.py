"""Low-rank adapters (Hu et al. 2022): a frozen weight W acts as W + B·A."""

import re

from torch import nn

from .. import random
from .._support.errors import InputError, require
from ..tree._types import Weights
from ._surgery import classifier_names

_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.", ".lora_B.default."
_ATTENTION = re.compile("attn|attention")


def add_lora(network: nn.Module, rank: int, seed: int) -> None:
    """Adapt the linear layers of attention, or without any, the linear layers and convolutions.

    Only the adapters and the classifier are left to train.
    """
    peft = require("peft", "transformers")
    head = [network.get_parameter(name) for name in classifier_names(network)]
    spared = {id(p) for p in head}
    for layer in network.modules():
        if isinstance(layer, nn.MultiheadAttention):  # It never calls its linear layer.
            spared.update(map(id, layer.parameters()))
    layers = {n: m for n, m in network.named_modules() if _fits(m) and id(m.weight) not in spared}
    attention = [n for n, m in layers.items() if type(m) is nn.Linear and _ATTENTION.search(n)]
    if not layers:
        raise InputError("LoRA needs a linear or convolution layer besides the classifier.")
    # peft matches a list by the ends of names, and a pattern against the whole.
    targets = "|".join(map(re.escape, attention or layers))
    with random.forked(random.fold(random.key(seed, "cpu"), 1)):
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), network
        )
    for parameter in head:
        parameter.requires_grad_(True)


def _fits(layer: nn.Module) -> bool:
    """Whether an adapter beside the layer is the same as a change to its weight."""
    if type(layer) is nn.Conv2d:
        return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return type(layer) is nn.Linear


def merged(weights: Weights) -> Weights:
    """The weights of the same function, for the architecture without the adapters."""
    result = {}
    for name, t in weights.items():
        if name.endswith(f"{_BASE}weight"):
            try:
                down, up = (weights[name.replace(_BASE, part)].flatten(1) for part in (_DOWN, _UP))
                t = t + (up.double() @ down.double()).view(t.shape).to(t.dtype)
            except (KeyError, IndexError, RuntimeError) as error:
                raise InputError(f"The adapter of {name} is missing or damaged.") from error
        if _DOWN not in name and _UP not in name:
            result[name.replace(_BASE, ".")] = t
    return result
