"""Choosing how to run the search: the model's form, its precision, compilation and graphs."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...errors import InputError
from ...searches import can_soften
from ...speed.compile import cannot_compile
from ...speed.graphs import can_capture
from ...speed.precision import autocast
from ...speed.quick import Survey, for_attacks
from ...speed.switches import tf32_products
from ..engine.options import PRECISIONS, Options
from ..inputs.model import InspectedModel, mirror_averaged, true_float32
from ..inputs.outputs import Logits
from .plans import Plan
from .runner import Runner

_COMPILE_SECONDS = 300
_FEWEST_PASSES = 20_000
_GPU_RATE = 2.5e13  # Multiplications in a second.


def exact_runner(model: InspectedModel, x: Tensor, plans: Sequence[Plan]) -> Runner:
    """The runner of the model as it was given, in true float32. `x` is a few images."""
    with true_float32(x.device):
        softens = model.is_plain and bool(plans) and can_soften(model.unflipped, x)
    logits = _as_searched(model, model.unflipped)
    context = partial(true_float32, x.device)
    return Runner(logits, context=context, softenable=logits if softens else None)


def quick_runner(
    model: InspectedModel,
    x: Tensor,
    plans: Sequence[Plan],
    exact: Runner,
    options: Options,
    *,
    passes: float,
) -> Runner:
    """The runner that searches first. It is `exact` if no quicker one would serve.

    Args:
        passes: How many images this process is expected to send through the model.
    """
    dtype, int8 = PRECISIONS[options.precision], options.precision == "int8"
    has_searches = any(plan.steps for plan in plans)
    if int8 and has_searches and not model.is_plain:
        raise InputError("int8 needs a model that torch runs, and that draws nothing at random.")
    if not has_searches or not (model.is_plain or dtype or options.compile):
        return exact

    def in_precision(form: Logits) -> Logits:
        def lowered(z: Tensor) -> Tensor:
            with autocast(dtype, z):
                return form(z).float()

        return _as_searched(model, lowered if dtype else form)

    with true_float32(x.device):
        searched = in_precision(
            for_attacks(model.unflipped, x, int8=int8) if model.is_plain else model.unflipped
        )
        # Softening needs each activation by itself, and not fused into its neighbours.
        if exact.softenable is None:
            softenable = None
        elif any(plan.softens for plan in plans):
            softenable = in_precision(for_attacks(model.unflipped, x, fused=False, int8=int8))
        else:  # This serves if annealing is only added later.
            softenable = in_precision(model.unflipped)
    compile = options.compile
    if compile is None:
        compile = (
            model.is_plain
            and _repays(model.unflipped, x[:1], passes)
            and cannot_compile(x.device) is None
        )
    kind = model.structure, model.flip, model.outputs.squashed_by, dtype, x.shape[1:], x.device
    return Runner(
        searched,
        compile=compile,
        kind=" ".join(map(str, kind)),
        required=bool(options.compile),
        repeatable=model.is_plain,
        capture=x.is_cuda and model.is_plain and can_capture(searched, x[:2]),
        context=partial(tf32_products, True),
        softenable=softenable,
        looks_ahead=x.is_cpu and model.is_plain and not compile,
    )


def _as_searched(model: InspectedModel, form: Logits) -> Logits:
    """A form of the model, with its averaging over mirrors, and without a final softmax."""
    averaged = mirror_averaged(form) if model.flip else form
    if model.outputs.squashed_by is None:
        return averaged
    return lambda z: model.outputs.as_logits(averaged(z))


def _repays(model: Logits, x: Tensor, passes: float) -> bool:
    """Whether compiling would repay its time. This is a count, so the choice always repeats."""
    if passes < _FEWEST_PASSES:
        return False
    survey = Survey(model, x)
    if x.is_cuda:
        return passes * survey.total / _GPU_RATE > _COMPILE_SECONDS
    return survey.repays_compiling(passes)
