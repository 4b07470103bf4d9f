"""Choosing how to run the search: the model's form, its precision, compilation and graphs."""

from functools import partial

import torch
from torch import Tensor

from ...attacks.soften import can_soften
from ...speed.compile import cannot_compile, tf32_products
from ...speed.quick import Survey, for_attacks
from ..inputs.model import Logits, true_float32, with_flip
from ..inputs.outputs import Outputs
from ..inputs.traits import Traits
from ..suites.named import Suite
from .graphs import can_capture
from .runner import Runner

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16}

_COMPILE_SECONDS = 300
_FEWEST_PASSES = 20_000
_GPU_RATE = 2.5e13  # Multiplications in a second.


def runners(
    model: Logits,
    x: Tensor,
    traits: Traits,
    outputs: Outputs,
    suite: Suite,
    *,
    count: float,
    flip: bool,
    dtype: torch.dtype | None,
    compile: bool | None,
    structure: str,
) -> tuple[Runner, Runner]:
    """The exact runner, and the quick one that searches first.

    Args:
        x: A few images.
        count: The examples that this process will attack, times the budget.
        structure: Describes the model, so that others like it share its compiled code.
    """
    device, required = x.device, bool(compile)
    plain = not (traits.randomised or traits.dynamic)

    def wrap(form: Logits) -> Logits:
        whole = with_flip(form) if flip else form
        return (lambda z: outputs.as_logits(whole(z))) if outputs.squashed_by else whole

    with true_float32(device):
        softens = plain and bool(suite.plans) and can_soften(model, x)
    exact = Runner(
        wrap(model),
        context=partial(true_float32, device),
        softenable=wrap(model) if softens else None,
    )
    if not any(plan.steps for plan in suite.plans) or not (plain or dtype or compile):
        return exact, exact
    with true_float32(device):
        form = for_attacks(model, x) if plain else model
        unfused = model if softens else None  # That serves if annealing is only added later.
        if softens and any(plan.softens for plan in suite.plans):
            unfused = for_attacks(model, x, fused=False)
    if compile is None:
        passes = sum(kind.share * plan.passes for kind, plans in suite.parts for plan in plans)
        compile = plain and _repays(model, x[:1], count * passes) and cannot_compile(device) is None

    def lowered(form: Logits, z: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return form(z).float()

    def prepared(form: Logits) -> Logits:
        return wrap(partial(lowered, form) if dtype else form)

    searched = prepared(form)
    return exact, Runner(
        searched,
        compile=compile,
        kind=f"{structure} {flip} {outputs.squashed_by} {dtype} {x.shape[1:]} {device}",
        required=required,
        repeatable=plain,
        capture=device.type == "cuda" and plain and can_capture(searched, x[:2]),
        context=partial(tf32_products, True),
        softenable=None if unfused is None else prepared(unfused),
        looks_ahead=x.is_cpu and plain and not compile,
    )


def _repays(model: Logits, x: Tensor, passes: float) -> bool:
    """Whether compiling would repay its time. This is a count, so the choice always repeats."""
    if passes < _FEWEST_PASSES:
        return False
    survey = Survey(model, x)
    if x.is_cuda:
        return passes * survey.total / _GPU_RATE > _COMPILE_SECONDS
    return survey.repays_compiling(passes)
