"""How large a model is, and how much work one image takes."""

from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .normalize import network_of
from .stateless.copies import named_tensors
from .stateless.functional import Run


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
    network = network_of(module)
    tensors = dict(named_tensors(network))
    counter = FlopCounterMode(display=False)
    macs: Counter[str] = Counter()

    def watch(name: str, layer: nn.Module) -> None:
        def add(sign: int) -> None:
            macs[name] += sign * counter.get_total_flops() // 2

        hooks.enter_context(layer.register_forward_pre_hook(lambda *_: add(-1)))
        hooks.enter_context(layer.register_forward_hook(lambda *_: add(+1)))

    like = next((t for t in tensors.values() if t.is_floating_point()), torch.empty(0))
    run, frozen = Run(network, copy=False), {name: t.detach() for name, t in tensors.items()}
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                watch(name, layer)
        # The counter does not know fused attention, which some layers use without gradients.
        hooks.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            run(frozen, {}, like.new_zeros((1, *shape)))

    def total(name: str, layer: nn.Module) -> int:
        """A list of modules is never called itself."""
        inside = (total(f"{name}.{n}", child) for n, child in layer.named_children())
        return macs[name] if name in macs else sum(inside)

    operators = counter.get_flop_counts().get("Global", {})
    return ModelCounts(
        parameters=_size(network),
        trainable=sum(p.numel() for p in network.parameters() if p.requires_grad),
        macs=counter.get_total_flops() // 2,
        by_module={n: (_size(m), total(n, m)) for n, m in network.named_modules() if n},
        by_operator={str(op).removeprefix("aten."): n // 2 for op, n in operators.items()},
    )


def _size(layer: nn.Module) -> int:
    return sum(p.numel() for p in layer.parameters())
