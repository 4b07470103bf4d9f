"""From a model and a method to `init` and `step`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import random, tree
from ..attacks.call import checking_images
from ..errors import InputError
from ..models import Model
from ..models.logits import tensor_of
from ..models.stateless.functional import Run
from ..parallel import World
from ..speed.compile import compiled
from ..speed.quick import PLAIN, describe
from ..torch_internals.derivatives import is_differentiated
from ..torch_internals.tracing import is_plain_eager
from ..tree.memory import is_out_of_memory, with_strides_of
from ..tree.types import Key, Weights
from ._cuda_graph import Graphed
from ._execution import Execution, parts_for
from ._forward import Passes
from ._host_average import averaging_on_host
from ._stacking import stacked_step
from ._state import Method, State
from ._tuning import tuned_form
from .frozen import frozen_names, sharing, without
from .objectives import remembering as _remembering
from .objectives.protocols import Metrics, Sizes
from .precision import PRECISIONS, initial_scale
from .stages import Batches, Findings, Stages

Step = Callable[[State, Batches], tuple[State, Metrics]]

_MANY_LEAVES = 32
"""Past this, compiling a CPU's update doubles the time to compile, and saves 2% of a step."""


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
    """

    init: Callable[..., State]
    step: Step
    refresh: Callable[[State, Batches], State]
    tuning: Callable[[Batches], str | None] = lambda batches: None
    check: Callable[[State, Batches], None] = lambda state, batches: None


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
        sizes: Of the data, for a `StatefulObjective` and for `execution.part_size`.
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
    attack_dtype = PRECISIONS.get(execution.attack_precision, dtype)
    if stacked and (dtype or attack_dtype or world.size > 1):
        raise InputError("Stacked models train in float32, and each on one process.")
    if execution.recompute:
        if stacked or not isinstance(model.apply, Run):
            raise InputError("Recomputing activations needs one model that came from a module.")
        model = model._replace(apply=model.apply.checkpointed())
    if execution.part_size is not None and sizes is None:
        raise InputError("execution.part_size divides the batch, so make_trainer needs `sizes`.")
    parts = parts_for(execution, sizes.batch_size // world.size) if sizes else execution.accumulate
    synced = world if execution.batch_norm == "sync" and world.size > 1 else None
    stages = Stages(
        Passes(model.apply, synced),
        (lambda: method) if isinstance(method, Method) else method,
        dtype,
        attack_dtype,
        parts,
        execution.channels_last and not stacked,
        execution.batch_norm,
        world,
        donate,
        Findings(),
        frozen=frozen_names(model),
    )
    steps = _Steps(model, stages, execution, stacked, sizes)
    step: Step = steps.step
    if execution.ema_on_cpu:
        step = averaging_on_host(step, stages.method, stacked, stages.frozen)
    return Trainer(steps.init, step, steps.refresh, steps.tuning, steps.check)


class _Steps:
    """Checks, tunes, compiles and captures a step anew for each shape of batch, as in a ramp."""

    def __init__(
        self, model: Model, stages: Stages, execution: Execution, stacked: bool, sizes: Sizes | None
    ) -> None:
        self.model, self.stages, self.execution = model, stages, execution
        self.stacked, self.sizes = stacked, sizes
        self.tuned: dict[tuple[int, ...], Stages] = {}
        self.built: dict[Any, Step] = {}
        self.checked: set[Any] = set()
        self.pool: Any = None

    def init(self, key: Key, **settings: float) -> State:
        random.check_key(key)
        stages, device = self.stages, key.device

        def placed(pair: tuple[Weights, Weights], device: torch.device) -> tuple[Weights, Weights]:
            def place(t: Tensor) -> Tensor:
                last = stages.channels_last and t.ndim == 4
                layout = torch.channels_last if last else torch.preserve_format
                return torch.empty_like(t, device=device, memory_format=layout).copy_(t)

            return tree.map(place, pair)

        params, buffers = weights = placed(own := self.model[:2], device)
        if not params:
            raise InputError("The model has no trainable parameters.")
        method = stages.method(**settings)  # With numbers, which the factories can check.
        if method.ema is not None and self.execution.ema_on_cpu and not key.is_cpu:
            weights = placed(own, torch.device("cpu"))
        ema = method.ema and sharing(method.ema.init(without(weights, stages.frozen)), weights[1])
        kind = torch.promote_types(tree.leaves(params)[0].dtype, torch.float32)
        state = State(
            params,
            buffers,
            method.optimizer.init(params),
            None if method.perturbation is None else method.perturbation.init(params),
            None if method.preconditioner is None else method.preconditioner.init(params),
            ema,
            initial_scale(device) if stages.dtype == torch.float16 else None,
            torch.zeros_like(key),
            key.clone(),
            {name: torch.tensor(v, dtype=kind, device=device) for name, v in settings.items()},
            None,
        )
        teacher = self._teacher(method)
        frozen = None
        if teacher is self.model:
            frozen = sharing(placed(without(own, stages.frozen), device), buffers)
        elif teacher is not None:
            frozen = placed(teacher[:2], device)
        kept = _remembering.initial(method.objective, self.sizes, frozen, device)
        return state._replace(objective=kept)

    def step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        _refuse_derivative(state)
        if not is_plain_eager():  # Nothing can be tried out while the caller traces or vmaps.
            return (tree.vmap(self.stages.step) if self.stacked else self.stages.step)(
                state, batches
            )
        built = self.built.get(_shapes(batches), self._first_step)
        new, metrics = built(state, batches)
        return new if new is state else with_strides_of(state, new), metrics

    def _first_step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        shapes, execution = _shapes(batches), self.execution
        if execution.cuda_graph and not state.key.is_cuda:
            raise InputError(
                f"cuda_graph needs a CUDA device, but the state is on {state.key.device}."
            )
        if not (self.stacked or execution.compile or execution.cuda_graph):
            step = self._stages_for(batches).step
            with self._checking(state):
                result = step(state, batches)
            self.built[shapes] = step
            return result
        if shapes not in self.checked:
            try:
                self.check(state, batches)
            except RuntimeError as error:
                if not is_out_of_memory(error):  # The compiled step may need less.
                    raise
        self.built[shapes] = self._build(self._stages_for(batches), on_gpu=state.key.is_cuda)
        return self.built[shapes](state, batches)

    def check(self, state: State, batches: Batches) -> None:
        stages = replace(self._stages_for(batches), donate=False)
        shapes, state = _shapes(batches), state._replace(ema=None)
        if self.stacked:
            state, batches = tree.map(lambda t: t[0], (state, batches))
        with self._checking(state), random.forked(random.key(0, "cpu"), state.key.device):
            stages.step(state, batches)
        self.checked.add(shapes)

    def refresh(self, state: State, batches: Batches) -> State:
        _refuse_derivative(state)
        stages = self._stages_for(batches)
        if is_plain_eager():
            self._find_teacher(tree.map(lambda t: t[0], state) if self.stacked else state)
        return (tree.vmap(stages.refresh) if self.stacked else stages.refresh)(state, batches)

    def tuning(self, batches: Batches) -> str | None:
        return describe() if self._stages_for(batches).form.kernels else None

    @contextmanager
    def _checking(self, state: State) -> Iterator[None]:
        self._find_teacher(state)
        self.stages.findings.checking = True
        try:
            with checking_images():
                yield
        finally:
            self.stages.findings.checking = False

    def _find_teacher(self, state: State) -> None:
        """A state may come from the `init` of another trainer."""
        if state.objective and state.objective.teacher and not self.stages.findings.teacher:
            self._teacher(self.stages.method(**state.settings))

    def _teacher(self, method: Method) -> Model | None:
        teacher = _remembering.teacher_of(method.objective, self.model)
        if teacher is not None:
            written_out = self.stacked and self.execution.compile
            self.stages.findings.teacher = Passes(teacher.apply, written_out=written_out)
        return teacher

    def _stages_for(self, batches: Batches) -> Stages:
        """The model's quick form is checked by running it, which cannot be done while tracing."""
        stages, apply = self.stages, self.model.apply
        if not (self.execution.tuned and stages.dtype is None and is_plain_eager()):
            return stages
        x = tree.leaves(batches)[0]
        if not (isinstance(x, Tensor) and x.is_cpu and x.ndim == 4 + self.stacked):
            return stages

        def logits(params: Weights, buffers: Weights, x: Tensor, **options: Any) -> Any:
            output, buffers = apply(params, buffers, x, **options)
            return tensor_of(output, x), buffers

        if (shape := tuple(x.shape[-3:])) not in self.tuned:
            form = tuned_form(self.model._replace(apply=logits), shape)
            # A block that is computed again would be computed outside the form.
            recomputes = isinstance(apply, Run) and apply.recomputes
            self.tuned[shape] = replace(stages, form=PLAIN if recomputes else form)
        return self.tuned[shape]

    def _build(self, stages: Stages, *, on_gpu: bool) -> Step:
        execution, teacher = self.execution, stages.findings.teacher
        applies = [self.model.apply, *([] if teacher is None else [teacher.apply])]
        traceable = all(apply.compiles for apply in applies if isinstance(apply, Run))
        backend = execution.backend if execution.compile else None
        if self.stacked:
            in_place = stages.donate and (execution.compile or execution.cuda_graph)
            step = stacked_step(stages, backend if traceable else None, in_place)
        else:
            traceable = traceable and not stages.form.beats_compiler
            many = traceable and not on_gpu and len(self.model.params) > _MANY_LEAVES
            stages = replace(stages, in_place=stages.donate and not many)
            for name in _to_compile(stages, traceable, many) if backend else []:
                setattr(stages, name, compiled(getattr(stages, name), execution.backend))
            step = stages.step
        if not execution.cuda_graph:
            return step
        self.pool = self.pool or torch.cuda.graph_pool_handle()
        return Graphed(step, self.pool, stages.world)


def _refuse_derivative(state: State) -> None:
    """It would miss what flows through the attack and the running statistics, and so be wrong."""
    if is_differentiated([*state.settings.values(), *state.params.values()]):
        raise InputError(
            "A trainer's step cannot be differentiated: it keeps no graph of its attack, its "
            "gradient or its running statistics. For the derivative with respect to a setting, "
            "write the steps with the model's `apply`, `tree.value_and_grad` and the optimiser's "
            "`update`, which torch.func can differentiate. To train, give it settings and weights "
            "that do not require a gradient."
        )


def _to_compile(stages: Stages, traceable: bool, many_leaves: bool) -> list[str]:
    if not traceable:
        return ["load", "update"]
    update = [] if many_leaves else ["update"]
    # Compiled whole, accumulation would be unrolled, and the parts might be alive at once.
    whole = stages.accumulate == 1 and not many_leaves
    return ["load", "logits", *(["descend"] if whole else ["gradient", *update])]


def _shapes(batches: Batches) -> Any:
    leaves = [t for t in tree.leaves(batches) if isinstance(t, Tensor)]
    return type(batches), *((t.shape, t.dtype, t.device) for t in leaves)
