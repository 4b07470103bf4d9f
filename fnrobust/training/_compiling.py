"""Choosing which regions of a step to compile."""

from dataclasses import replace
from functools import partial

from ..models.stateless.functional import ModuleApply
from ..speed.compile import compiled
from ._execution import Execution
from ._state import State
from .step.context import Context
from .step.stacked import stacked_step
from .step.stages import Region, Step, make_stages

_MANY_TENSORS = 32
"""Past this, compiling a CPU's update doubles the time to compile, and saves 2% of a step."""


def build_step(
    context: Context, execution: Execution, state: State, *, stacked: bool, traces_update: bool
) -> Step:
    """The step for states like this one, compiled as far as `execution` asks and that pays.

    Args:
        traces_update: The optimiser can be compiled.
    """
    traces_model = _models_compile(context)
    if stacked:
        backend = execution.backend if execution.compile and traces_model else None
        in_place = context.donate and (execution.compile or execution.cuda_graph)
        return stacked_step(context, backend, in_place=in_place)

    compile_passes = traces_model and not context.form.beats_compiler
    is_slow_to_compile = state.key.is_cpu and len(state.params) > _MANY_TENSORS
    may_skip_update = compile_passes or context.form.blocks
    compile_update = traces_update and not (may_skip_update and is_slow_to_compile)
    context = replace(context, in_place=context.donate and compile_update)
    if not execution.compile:
        return make_stages(context).step

    regions: list[Region] = ["load"]
    # Compiled whole, accumulation would be unrolled, and the parts might be alive at once.
    if compile_passes and compile_update and context.parts == 1:
        regions += ["attack_pass", "descend"]
    else:
        if compile_passes:
            regions += ["attack_pass", "part_gradient"]
        if compile_update:
            regions.append("apply_gradient")
    compiler = partial(compiled, backend=execution.backend)
    return make_stages(context, dict.fromkeys(regions, compiler)).step


def _models_compile(context: Context) -> bool:
    """Whether the compiler can follow the model and the teacher."""
    models = [model for model in (context.model, context.findings.teacher) if model is not None]
    return all(model.apply.compiles for model in models if isinstance(model.apply, ModuleApply))
