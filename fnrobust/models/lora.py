"""Low-rank adapters (Hu et al. 2022): a frozen weight W acts as W + B·A."""

import math
import re
from collections import Counter
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from .. import random
from ..errors import InputError
from ..tree.types import Weights
from .surgery import classifier_names, replace_layers

_ATTENTION = re.compile("attn|attention")
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

_BASE = re.compile(r"(?P<layer>.*\.)base_layer\.(?P<tensor>weight|bias)")
_ORIGINAL = re.compile(r"(?P<layer>.*\.)parametrizations\.(?P<tensor>\w+)\.original")


class Adapted(nn.Module):
    """A linear or convolution layer with an adapter beside it, under the names that peft uses.

    A call goes through A and then B, so the backward pass needs no gradient as large as W. An
    owner that does not call the layer, but reads its `weight`, gets W + B·A.
    """

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int, *, adapts_weight: bool) -> None:
        super().__init__()
        down: nn.Module
        up: nn.Linear | nn.Conv2d
        if isinstance(layer, nn.Linear):
            down = nn.Linear(layer.in_features, rank, bias=False)
            up = nn.Linear(rank, layer.out_features, bias=False)
        else:
            window = layer.kernel_size, layer.stride, layer.padding
            down = nn.Conv2d(layer.in_channels, rank, *window, bias=False)  # type: ignore[arg-type]
            up = nn.Conv2d(rank, layer.out_channels, 1, bias=False)
        nn.init.zeros_(up.weight)
        self.base_layer, self.adapts_weight = layer, adapts_weight
        self.lora_A = nn.ModuleDict({"default": down.to(layer.weight)})
        self.lora_B = nn.ModuleDict({"default": up.to(layer.weight)})
        for name in layer.__constants__:  # Its sizes, stride and so on.
            setattr(self, name, getattr(layer, name))

    def forward(self, input: Tensor) -> Tensor:
        return self.base_layer(input) + self.lora_B["default"](self.lora_A["default"](input))

    @property
    def weight(self) -> Tensor:
        if not self.adapts_weight:
            return self.base_layer.weight
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _with_product(self.base_layer.weight, down, up)  # type: ignore[arg-type]

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias


class LowRankChange(nn.Module):
    """W + B·A, as a parametrisation of a matrix that is no layer's, as in MultiheadAttention."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        bound = 1 / math.sqrt(inputs)  # As a linear layer starts.
        self.lora_A = nn.Parameter(torch.empty(rank, inputs).uniform_(-bound, bound).to(weight))
        self.lora_B = nn.Parameter(weight.new_zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return _with_product(weight, self.lora_A, self.lora_B)


def add_lora(network: nn.Module, rank: int, on: str, seed: int | None) -> None:
    """Adapt the projections of attention, or without any, the linear layers and convolutions.

    Only the adapters and the classifier are left to train.

    Args:
        on: With "calls", an adapter acts only where its layer is called.
        seed: Decides each A. With none, torch's generator does.
    """
    head = [network.get_parameter(name) for name in classifier_names(network)]
    # Merging an adapter into a weight that two layers share would change them both.
    owners = Counter(id(p) for _, p in network.named_parameters(remove_duplicate=False))
    excluded = {id(p) for p in head} | {weight for weight, count in owners.items() if count > 1}
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if _can_adapt(layer) and id(layer.weight) not in excluded
    }
    chosen = [m for name, m in layers.items() if type(m) is nn.Linear and _ATTENTION.search(name)]
    matrices = _attention_matrices(network) if on == "weights" else []
    if not (chosen or matrices):
        chosen = list(layers.values())
    if not (chosen or matrices):
        raise InputError("LoRA needs a linear or convolution layer besides the classifier.")
    network.requires_grad_(False)
    for parameter in head:
        parameter.requires_grad_(True)
    with nullcontext() if seed is None else random.forked(random.fold(random.key(seed, "cpu"), 1)):
        adapted: dict[nn.Module, nn.Module] = {
            layer: Adapted(layer, rank, adapts_weight=on == "weights") for layer in chosen
        }
        replace_layers(network, adapted.get)
        for owner, name in matrices:
            register_parametrization(owner, name, LowRankChange(getattr(owner, name), rank))


def merged(weights: Weights) -> Weights:
    """The weights of the same function, for the architecture without the adapters."""
    result = dict(weights)
    for name in weights:
        found = _BASE.fullmatch(name) or _ORIGINAL.fullmatch(name)
        if found is None:
            continue
        if found.re is _BASE:  # A layer inside an `Adapted`.
            adapter = [f"{found['layer']}lora_{part}.default.weight" for part in "AB"]
        else:  # A matrix with a parametrisation, which may be the model's own.
            adapter = [f"{name.removesuffix('original')}0.lora_{part}" for part in "AB"]
            if not any(part in weights for part in adapter):
                continue
        weight = result.pop(name)
        if found["tensor"] != "bias":
            try:
                down, up = (result.pop(part).double() for part in adapter)
                weight = _with_product(weight, down, up)
            except (KeyError, IndexError, RuntimeError) as error:
                raise InputError(f"The adapter of {name} is missing or damaged.") from error
        result[found["layer"] + found["tensor"]] = weight
    return result


def _with_product(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return weight + (up.flatten(1) @ down.flatten(1)).view(weight.shape).to(weight.dtype)


def _can_adapt(layer: nn.Module) -> bool:
    """Whether an adapter beside the layer is the same as a change to its weight."""
    if type(layer) is nn.Conv2d:
        plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    else:
        plain = type(layer) is nn.Linear
    return plain and isinstance(layer.weight, nn.Parameter)  # Weight norm computes its own.


def _attention_matrices(network: nn.Module) -> list[tuple[nn.Module, str]]:
    """The owner and the name of each projection of torch's own attention."""
    found: list[tuple[nn.Module, str]] = []
    for layer in network.modules():
        if isinstance(layer, nn.MultiheadAttention):
            found += [(layer, name) for name in _PROJECTIONS if getattr(layer, name) is not None]
            found.append((layer.out_proj, "weight"))
    return found
