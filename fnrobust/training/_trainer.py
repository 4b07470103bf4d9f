"""From a model and a method to `init` and `step`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..errors import InputError
from ..models import Model
from ..models.stateless.functional import ModuleApply
from ..parallel import World
from ..speed.precision import PRECISIONS, AttackPrecision
from ..tree.types import Batches
from ._dispatch import Dispatcher
from ._execution import Execution, parts_for
from ._host_average import with_host_average
from ._state import Method, State
from ._tuning import Shape, Tuning
from .frozen import frozen_names
from .objectives.protocols import Sizes
from .step.context import Context
from .step.forward import ModelPass
from .step.stages import Step


@dataclass(frozen=True)
class Trainer:
    """The pure functions of training.

    Attributes:
        init: `init(key, **settings) -> state`, on the key's device, sharing no memory with the
            model.
        step: `step(state, batch) -> state, metrics`. The metrics are 0-d tensors: means over
            the examples of all processes. With an attack they include "unmoved", the share of
            images that it returned as they were.
        refresh: `refresh(state, batch) -> state`. With a preconditioner, call it before the
            step at every `period`-th step. It synchronises, which is why it is not in the step.
        tuning: `tuning(batch)` names the tuned kernels that steps on such batches use, or is None.
        check: `check(state, batch)` takes an eager step and throws it away. Like the first step on
            each shape of batch, it refuses normalised images, and an attack that needs a gradient
            which the model does not give.
        lower_precisions: `lower_precisions(shape, device)` lists those in which an attack on such
            images should be quicker than in float32.
        with_attack_precision: `with_attack_precision(name)` is this trainer with one of those.
        attack_gains: `attack_gains(state, batch)` gives how much the attack raises the mean loss of
            this process's examples, and how much it would if it were not lowered.
        release: `release()` destroys the CUDA graphs and frees their memory. The states stay
            valid, and a later step captures again.
    """

    init: Callable[..., State]
    step: Step
    refresh: Callable[[State, Batches], State]
    tuning: Callable[[Batches], str | None] = lambda batches: None
    check: Callable[[State, Batches], None] = lambda state, batches: None
    _: KW_ONLY
    lower_precisions: Callable[[Shape, torch.device], list[AttackPrecision]]
    with_attack_precision: Callable[[AttackPrecision], Trainer]
    attack_gains: Callable[[State, Batches], Tensor]
    release: Callable[[], None]


def make_trainer(
    model: Model,
    method: Method | Callable[..., Method],
    execution: Execution | None = None,
    *,
    world: World | None = None,
    donate: bool = False,
    stacked: bool = False,
    sizes: Sizes | None = None,
) -> Trainer:
    """Compose a step.

    Args:
        method: A method, or a function that builds one from the state's settings, such as
            `lambda lr, eps: Method(...)`. It is called inside the step with 0-d tensors, so
            changing a setting never recompiles, and settings can be vmapped.
        execution: With `compile`, the attack's pass is compiled once and called many times.
            `torch.compile(trainer.step, fullgraph=True)` works too, but unrolls the attack.
        world: The processes that share each batch.
        donate: Let `step` write the new state into the memory of the old, which must not be
            used again. CUDA graphs need this, and without it an objective's memory is copied
            at each step.
        stacked: `step` and `refresh` take states and batches joined by `tree.stack`, and vmap.
        sizes: Of the data, for an objective that keeps a state, and for `execution.part_size`.
    """
    execution, world = execution or Execution(), world or World()
    if not isinstance(model, Model):
        raise InputError(
            f"make_trainer takes a Model, such as models.functional(module), but got "
            f"{type(model).__name__}."
        )
    if execution.cuda_graph and not donate:
        raise InputError("A CUDA graph works in fixed memory, so it needs donate=True.")
    dtype = PRECISIONS[execution.precision.lower()]
    if stacked and (execution.is_lowered or world.size > 1):
        raise InputError("Stacked models train in float32, and each on one process.")
    if execution.recompute:
        if stacked or not isinstance(model.apply, ModuleApply):
            raise InputError("Recomputing activations needs one model that came from a module.")
        model = model._replace(apply=model.apply.checkpointed())
    if execution.part_size is not None and sizes is None:
        raise InputError("execution.part_size divides the batch, so make_trainer needs `sizes`.")
    parts = parts_for(execution, sizes.batch_size // world.size) if sizes else execution.accumulate
    syncs_norm = execution.batch_norm == "sync" and world.size > 1
    context = Context(
        model=ModelPass(model.apply, synced=world if syncs_norm else None),
        method=(lambda: method) if isinstance(method, Method) else method,
        dtype=dtype,
        attack_dtype=dtype,
        parts=parts,
        channels_last=execution.channels_last and not stacked,
        batch_norm=execution.batch_norm,
        world=world,
        frozen=frozen_names(model),
        donate=donate,
    )
    tuning = Tuning(model, execution)
    return _trainer_for(
        model, context, execution, tuning, stacked, sizes, execution.attack_precision
    )


def _trainer_for(
    model: Model,
    context: Context,
    execution: Execution,
    tuning: Tuning,
    stacked: bool,
    sizes: Sizes | None,
    attack_precision: str,
) -> Trainer:
    """Not a closure, which would refer to itself and so keep the model on the device."""
    attack_dtype = torch.bfloat16 if attack_precision == "bfloat16" else context.dtype
    lowered = replace(context, attack_dtype=attack_dtype, attack_in_int8=attack_precision == "int8")
    dispatcher = Dispatcher(model, lowered, execution, tuning, stacked=stacked, sizes=sizes)
    step: Step = dispatcher.step
    if execution.ema_on_cpu:
        step = with_host_average(step, lowered, stacked=stacked)
    return Trainer(
        dispatcher.init,
        step,
        dispatcher.refresh,
        dispatcher.tuning,
        dispatcher.check,
        lower_precisions=tuning.lower_precisions,
        with_attack_precision=partial(
            _trainer_for, model, context, execution, tuning, stacked, sizes
        ),
        attack_gains=dispatcher.attack_gains,
        release=dispatcher.release,
    )
