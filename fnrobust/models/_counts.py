"""Counting a model's outputs, its parameters, and the work that one image takes."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .. import random
from ..errors import InputError
from .checked import FunctionModule, explaining_failure
from .normalize import network_of
from .stateless.copies import named_tensors
from .stateless.functional import ModuleApply


class OtherChannels(InputError):
    """The model failed on the images, but takes them with this number of channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.channels = channels

    def __str__(self) -> str:
        wanted, given = ("RGB", "grey") if self.channels == 3 else ("grey", "RGB")
        return (
            f"The model takes {wanted} images, but these are {given}. Convert them: in training, "
            f"with --set data.channels={self.channels}."
        )


def count_outputs(
    module: nn.Module | Callable[[Tensor], Any],
    shape: tuple[int, ...],
    *,
    device: torch.device | None = None,
) -> int:
    """The number of logits for an image of shape C×H×W, or an error that says why there are none.

    This makes one pass in inference mode, on the module's device, and changes nothing.

    Args:
        device: Where a function takes its images.

    Raises:
        OtherChannels: If the images are grey and the model takes RGB ones, or the reverse.
    """
    if isinstance(module, nn.Module):
        x = blank_images(module, 2, shape)
    else:
        module, x = FunctionModule(module), torch.zeros(2, *shape, device=device)
    try:
        return _count_logits(module, x)
    except InputError as error:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise
        channels = 1 if x.shape[1] == 3 else 3
        try:
            _count_logits(module, x[:, :1].repeat(1, channels, 1, 1))
        except InputError:
            raise error from error.__cause__
        raise OtherChannels(channels) from error


def blank_images(module: nn.Module, count: int, shape: tuple[int, ...]) -> Tensor:
    """Zeros on the device of a module's weights, and of their type."""
    floats = (t for _, t in named_tensors(module) if t.is_floating_point())
    return next(floats, torch.empty(0)).new_zeros((count, *shape))


def _count_logits(module: nn.Module, x: Tensor) -> int:
    apply = ModuleApply(module, copy=False, logits=True)
    same_generator = random.forked(random.key(0, "cpu"), x.device)
    with explaining_failure(x, train=False), torch.no_grad(), same_generator:
        logits, _ = apply(dict(named_tensors(module)), {}, x)
    return int(logits.shape[1])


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
    tensors = {name: t.detach() for name, t in named_tensors(network)}
    counter = FlopCounterMode(display=False)
    macs: Counter[str] = Counter()

    def watch(name: str, layer: nn.Module) -> None:
        """Charge a layer with what the total grows by while it runs."""

        def before(*_: object) -> None:
            macs[name] -= counter.get_total_flops() // 2

        def after(*_: object) -> None:
            macs[name] += counter.get_total_flops() // 2

        hooks.enter_context(layer.register_forward_pre_hook(before))
        hooks.enter_context(layer.register_forward_hook(after))

    apply = ModuleApply(network, copy=False)
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                watch(name, layer)
        with torch.no_grad(), _unfused_attention(), counter:
            apply(tensors, {}, blank_images(network, 1, shape))

    def total(name: str, layer: nn.Module) -> int:
        """A layer that is never called itself, such as a list, gets the sum of its children."""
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


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """The counter does not know fused attention, which some layers use without gradients."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _size(layer: nn.Module) -> int:
    return sum(p.numel() for p in layer.parameters())
