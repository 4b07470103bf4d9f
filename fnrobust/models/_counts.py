"""How large a model is, and how much work one image takes."""

import copy
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ._normalize import network_of


class ModelCounts(NamedTuple):
    """Parameters, and multiply-accumulates for one image.

    Attributes:
        macs: Those of convolutions, matrix products and attention. Norms and activations are
            not counted, as is usual.
        by_module: The parameters and multiply-accumulates of each module, with all inside it.
    """

    parameters: int
    trainable: int
    macs: int
    by_module: dict[str, tuple[int, int]]
    by_operator: dict[str, int]


def count_model(module: nn.Module, shape: tuple[int, ...]) -> ModelCounts:
    """Count parameters and operations, with one pass on an image of shape C×H×W."""
    original = network_of(module)
    tensors = [*original.parameters(), *original.buffers()]
    network = copy.deepcopy(original, {id(t): t for t in tensors}).eval()
    counter = FlopCounterMode(display=False)
    macs: Counter[str] = Counter()

    def watch(name: str, layer: nn.Module) -> None:
        def add(sign: int) -> None:
            macs[name] += sign * counter.get_total_flops() // 2

        layer.register_forward_pre_hook(lambda *_: add(-1))
        layer.register_forward_hook(lambda *_: add(+1))

    for name, layer in network.named_modules():
        watch(name, layer)
    like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))
    # The counter does not know the CPU's fused attention, and it tracks modules through autograd.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        network(like.new_zeros((1, *shape)))

    def total(name: str, layer: nn.Module) -> int:
        """A list of modules is never called itself."""
        inside = (total(f"{name}.{n}", child) for n, child in layer.named_children())
        return macs[name] if name in macs else sum(inside)

    operators = counter.get_flop_counts().get("Global", {})
    return ModelCounts(
        parameters=_size(network),
        trainable=sum(p.numel() for p in network.parameters() if p.requires_grad),
        macs=macs[""],
        by_module={n: (_size(m), total(n, m)) for n, m in network.named_modules() if n},
        by_operator={str(op).removeprefix("aten."): n // 2 for op, n in operators.items()},
    )


def _size(layer: nn.Module) -> int:
    return sum(p.numel() for p in layer.parameters())
