"""Choosing how to run the search: the model's form, its precision, the batch, compilation."""

import logging
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from .._compile import has_compiler, tf32_products
from .._errors import InputError, choose
from ..models._inference import for_inference
from ._checks import Traits
from ._runner import Runner, can_capture
from ._subject import Examples, Logits, true_float32, with_flip
from ._suites import Suite

log = logging.getLogger("fnrobust")

_PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16}
_COMPILE_SECONDS = 300


def default_batch_size(examples: Examples, device: torch.device) -> int:
    """On a CPU, small enough to stay in its caches. On a GPU, large enough to fill it."""
    if device.type != "cuda":
        return min(max(2**18 // examples.pixels, 8), 256)
    memory = torch.cuda.get_device_properties(device).total_memory
    return min(max(memory // (4096 * examples.pixels), 8), 512)


def runners(
    model: Logits,
    x: Tensor,
    traits: Traits,
    suite: Suite,
    count: int,
    flip: bool,
    precision: str,
    compile: bool | None,
) -> tuple[Runner, Runner]:
    """The exact runner, and the quick one that searches first.

    Args:
        x: A few images.
        count: The examples that this process will attack.
    """
    dtype, device = choose("precision", precision, _PRECISIONS), x.device
    if compile and not has_compiler():
        raise InputError(
            "Compiling needs a C++ compiler, such as g++. Install one, or turn it off."
        )
    wrap = with_flip if flip else lambda given: given
    exact = Runner(wrap(model), context=partial(true_float32, device))
    plain = not (traits.randomised or traits.dynamic)
    if not suite.plans or not (plain or dtype or compile):
        return exact, exact
    with true_float32(device):
        form = for_inference(model, x) if plain and isinstance(model, nn.Module) else model
    if compile is None:
        passes = sum(plan.passes for plan in suite.plans) / (10 if suite.name == "fast" else 1)
        compile = plain and count * passes * _seconds(form, x) > _COMPILE_SECONDS and has_compiler()

    def lowered(z: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return form(z).float()

    searched = wrap(lowered if dtype else form)
    kind = f"{form} {flip} {precision} {x.shape[1:]} {device}"
    capture = device.type == "cuda" and plain and can_capture(searched, x)
    context = partial(tf32_products, True)
    return exact, Runner(searched, compile=compile, kind=kind, capture=capture, context=context)


def _seconds(model: Logits, x: Tensor) -> float:
    """A rough cost of one pass over one image, which does not depend on the machine's load."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(x[:1])
    flops = counter.get_total_flops()
    return flops / 5e13 if x.is_cuda else flops / 8e10 + x[0].numel() * 1e-8
