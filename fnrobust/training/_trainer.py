"""From a model and a method to `init` and `step`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .. import tree
from .._compile import compiled
from .._errors import InputError, check_range, choose, unknown
from .._memory import overwrite
from .._tracing import is_plain_eager
from .._types import Key
from ..models import Model
from ..parallel import World
from ..quick import describe
from ._cuda_graph import Graphed
from ._objectives import Metrics
from ._precision import PRECISIONS, initial_scale
from ._stages import Batches, Stages
from ._state import Method, State
from ._tuning import tuned_form

Step = Callable[[State, Batches], tuple[State, Metrics]]
Precision = Literal["float32", "bfloat16", "float16"]
AttackPrecision = Literal["same", "bfloat16"]
BatchNorm = Literal["average", "broadcast", "sync"]

_MANY_LEAVES = 32
"""Past this, compiling a CPU's update doubles the time to compile, and saves 2% of a step."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a step is carried out."""

    precision: Precision = "float32"
    """The type of convolutions and matrix products, in the attack too. Weights stay in float32.
    With float16 the loss is scaled, and a step whose gradient overflows is skipped."""
    accumulate: int = 1
    """Attack and differentiate each process's batch in this many parts, to save memory."""
    channels_last: bool = False
    """Keep images and kernels in the layout that convolutions prefer. In a stack, `vmap` joins
    the members' channels and so decides the layout."""
    batch_norm: BatchNorm = "average"
    """On several processes: normalise with each one's own statistics, and "average" the running
    ones or "broadcast" those of rank 0; or "sync", to normalise over the whole batch."""
    compile: bool = False
    """Compile with torch.compile. On a CPU this needs a C++ compiler."""
    backend: str = "inductor"
    """The backend of torch.compile."""
    cuda_graph: bool = False
    """Launch the whole step as one CUDA graph. Nothing in it may wait for the device."""
    tuned: bool = True
    """On a CPU in float32, use the tuned convolution where it suits the model, if it can be built
    and gives the model's own values and gradients. It changes only rounding."""
    attack_precision: AttackPrecision = "same"
    """With "bfloat16" the attack's passes alone are lowered, and the weights' gradient is not."""

    def __post_init__(self) -> None:
        if self.attack_precision not in get_args(AttackPrecision):
            raise unknown("attack_precision", self.attack_precision, get_args(AttackPrecision))
        choose("precision", self.precision, PRECISIONS)
        check_range("accumulate", self.accumulate, at_least=1)
        if self.batch_norm not in get_args(BatchNorm):
            raise unknown("batch_norm", self.batch_norm, get_args(BatchNorm))


@dataclass(frozen=True)
class Trainer:
    """The pure functions of training.

    Attributes:
        init: `init(key, **settings) -> state`, on the key's device, sharing no memory with the
            model.
        step: `step(state, batch) -> state, metrics`. The metrics are 0-d tensors: means over
            the examples of all processes.
        refresh: `refresh(state, batch) -> state`. With a preconditioner, call it before the
            step at every `period`-th step. It synchronises, which is why it is not in the step.
        tuning: `tuning(batch)` names the tuned kernels that steps on such batches use, or is None.
    """

    init: Callable[..., State]
    step: Step
    refresh: Callable[[State, Batches], State]
    tuning: Callable[[Batches], str | None] = lambda batches: None


def make_trainer(
    model: Model,
    method: Method | Callable[..., Method],
    execution: Execution | None = None,
    *,
    world: World | None = None,
    donate: bool = False,
    stacked: bool = False,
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
            used again. CUDA graphs need this.
        stacked: `step` and `refresh` take states and batches joined by `tree.stack`, and vmap.
    """
    execution, world = execution or Execution(), world or World()
    if execution.cuda_graph and not donate:
        raise InputError("A CUDA graph works in fixed memory, so it needs donate=True.")
    dtype = PRECISIONS[execution.precision.lower()]
    attack_dtype = PRECISIONS.get(execution.attack_precision, dtype)
    if stacked and (dtype or attack_dtype or world.size > 1):
        raise InputError("Stacked models train in float32, and each on one process.")
    stages = Stages(
        model,
        (lambda: method) if isinstance(method, Method) else method,
        dtype,
        execution.accumulate,
        execution.channels_last and not stacked,
        execution.batch_norm,
        world,
        attack_dtype,
    )

    def init(key: Key, **settings: float) -> State:
        return _initial_state(stages, key, settings)

    @cache
    def tuned(shape: tuple[int, ...]) -> Stages:
        return replace(stages, form=tuned_form(model, shape))

    def stages_for(batches: Batches) -> Stages:
        """The model's quick form is checked by running it, which cannot be done while tracing."""
        if not (execution.tuned and dtype is None and is_plain_eager()):
            return stages
        x = tree.leaves(batches)[0]
        return tuned(x.shape[-3:]) if x.is_cpu and x.ndim == 4 + stacked else stages

    def eager(name: str, state: State, batches: Batches) -> Any:
        stage = getattr(stages_for(batches), name)
        return (tree.vmap(stage) if stacked else stage)(state, batches)

    if execution.compile or execution.cuda_graph:
        step = _for_each_shape(stages_for, execution, donate, stacked)
    else:
        step = partial(eager, "step")

    def tuning(batches: Batches) -> str | None:
        return describe() if stages_for(batches).form.kernels else None

    return Trainer(init, step, partial(eager, "refresh"), tuning)


def _initial_state(stages: Stages, key: Key, settings: dict[str, float]) -> State:
    def place(t: Tensor) -> Tensor:
        last = stages.channels_last and t.ndim == 4
        layout = torch.channels_last if last else torch.preserve_format
        return torch.empty_like(t, device=key.device, memory_format=layout).copy_(t)

    params, buffers = tree.map(place, (stages.model.params, stages.model.buffers))
    if not params:
        raise InputError("The model has no trainable parameters.")
    method = stages.method(**settings)  # With numbers, which the factories can check.
    kind = torch.promote_types(tree.leaves(params)[0].dtype, torch.float32)
    return State(
        params,
        buffers,
        method.optimizer.init(params),
        None if method.perturbation is None else method.perturbation.init(params),
        None if method.preconditioner is None else method.preconditioner.init(params),
        None if method.ema is None else method.ema.init((params, buffers)),
        initial_scale(key.device) if stages.dtype == torch.float16 else None,
        torch.zeros_like(key),
        key.clone(),
        {name: torch.tensor(v, dtype=kind, device=key.device) for name, v in settings.items()},
    )


def _for_each_shape(
    stages_for: Callable[[Batches], Stages], execution: Execution, donate: bool, stacked: bool
) -> Step:
    """A step that is compiled and captured anew for each shape of batch, as in a size ramp."""
    steps: dict[Any, Step] = {}
    pools = []

    def step(state: State, batches: Batches) -> tuple[State, Metrics]:
        shapes = tuple((t.shape, t.dtype) for t in tree.leaves(batches))
        if shapes not in steps:
            device = state.key.device
            if execution.cuda_graph and device.type != "cuda":
                raise InputError(f"cuda_graph needs a CUDA device, but the state is on {device}.")
            build = _vmapped if stacked else partial(_by_stage, on_gpu=device.type == "cuda")
            steps[shapes] = build(stages_for(batches), execution, donate)
            if execution.cuda_graph:
                pools.append(torch.cuda.graph_pool_handle())
                steps[shapes] = Graphed(steps[shapes], pools[0])
        return steps[shapes](state, batches)

    return step


def _by_stage(stages: Stages, execution: Execution, donate: bool, *, on_gpu: bool) -> Step:
    # Compiled whole, accumulation would be unrolled, and the parts might be alive at once.
    descent = ["descend"] if stages.accumulate == 1 else ["gradient", "update"]
    if not on_gpu and len(stages.model.params) > _MANY_LEAVES:
        descent, donate = ["gradient"], False
    stages = replace(stages, in_place=donate)
    for name in ["load", "logits", *descent] if execution.compile else []:
        setattr(stages, name, compiled(getattr(stages, name), execution.backend))
    return stages.step


def _vmapped(stages: Stages, execution: Execution, donate: bool) -> Step:
    mapped = tree.vmap(stages.step)

    def step(state: State, batches: Batches) -> tuple[State, Metrics]:
        new, metrics = mapped(state, batches)
        return (overwrite(state, new) if donate else new), metrics

    return compiled(step, execution.backend) if execution.compile else step
