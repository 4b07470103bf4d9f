"""The functions of a `Trainer`: what happens around the pure step, in eager code.

The first step on each shape of batch is checked, and then tuned, compiled or captured. Later steps
reuse the result. A resolution ramp has several shapes.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor

from .. import random, tree
from ..errors import InputError
from ..models import Model
from ..searches import checking_images
from ..speed.graphs import GraphedStep, Graphs
from ..speed.memory import is_out_of_memory
from ..speed.quick import PLAIN, require_int8
from ..torch_internals.derivatives import is_differentiated
from ..torch_internals.tracing import is_plain_eager
from ..tree import Tree
from ..tree.memory import with_strides_of
from ..tree.types import Batches, Key
from ._compiling import build_step
from ._execution import Execution
from ._initial import initial_state
from ._state import Method, State
from ._tuning import Tuning
from .objectives.memory import teacher_of
from .objectives.protocols import Metrics, Sizes
from .step.context import Context
from .step.forward import ModelPass
from .step.gain import attack_gains
from .step.stages import Step, make_stages, refresh


class Dispatcher:
    """Keeps a step for each shape of batch. `Trainer` documents its public methods."""

    def __init__(
        self,
        model: Model,
        context: Context,
        execution: Execution,
        tuning: Tuning,
        *,
        stacked: bool,
        sizes: Sizes | None,
    ) -> None:
        self._model = model
        self._context = context
        self._execution = execution
        self._tuning = tuning
        self._stacked = stacked
        self._sizes = sizes
        plain_step = make_stages(context).step
        self._plain_step: Step = tree.vmap(plain_step) if stacked else plain_step
        self._steps: dict[Hashable, Step] = {}  # By the signature of a batch.
        self._checked: set[Hashable] = set()
        self._graphs = Graphs()

    def init(self, key: Key, **settings: float) -> State:
        random.check_key(key)
        method = self._context.method(**settings)  # With numbers, which the factories can check.
        self._check_optimizer(method)
        return initial_state(
            self._context,
            self._model,
            method,
            key,
            settings=settings,
            teacher=self._load_teacher(method),
            sizes=self._sizes,
            ema_on_cpu=self._execution.ema_on_cpu,
        )

    def step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        _refuse_derivative(state)
        if not is_plain_eager():  # Nothing can be tried out while the caller traces or vmaps.
            return self._plain_step(state, batches)
        step = self._steps.get(_signature(batches), self._first_step)
        new, metrics = step(state, batches)
        if new is not state:
            new = with_strides_of(state, new)
        return new, metrics

    def check(self, state: State, batches: Batches) -> None:
        step = make_stages(replace(self._context_for(batches), donate=False)).step
        one_state, one_batch = self._first_member((state._replace(ema=None), batches))
        with self._checking(state), random.forked(random.key(0, "cpu"), state.key.device):
            step(one_state, one_batch)
        self._checked.add(_signature(batches))

    def refresh(self, state: State, batches: Batches) -> State:
        _refuse_derivative(state)
        if is_plain_eager():
            self._ensure_teacher(state)
        refresh_one = partial(refresh, self._context_for(batches))
        return (tree.vmap(refresh_one) if self._stacked else refresh_one)(state, batches)

    def attack_gains(self, state: State, batches: Batches) -> Tensor:
        self._ensure_teacher(state)
        return attack_gains(self._context_for(batches), state, batches)

    def tuning(self, batches: Batches) -> str | None:
        return self._context_for(batches).form.describe()

    def release(self) -> None:
        self._graphs.release()

    def _first_step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        execution, signature = self._execution, _signature(batches)
        if execution.cuda_graph and not state.key.is_cuda:
            raise InputError(
                f"cuda_graph needs a CUDA device, but the state is on {state.key.device}."
            )
        # A ramp never returns to a size. A shape that does return is captured again, and stays.
        self.release()
        context = self._context_for(batches)
        if not (self._stacked or execution.compile or execution.cuda_graph):
            # An eager step makes the checks as it goes, so none is thrown away.
            step: Step = make_stages(context).step
            with self._checking(state):
                result = step(state, batches)
            self._steps[signature] = step
            return result

        method = self._method_of(state)
        self._check_optimizer(method)
        if signature not in self._checked:
            try:
                self.check(state, batches)
            except RuntimeError as error:
                if not is_out_of_memory(error):  # The compiled step may need less.
                    raise
        traceable = method.optimizer.traceable
        step = build_step(context, execution, state, stacked=self._stacked, traces_update=traceable)
        if execution.cuda_graph:
            step = GraphedStep(step, self._graphs, context.world)
        self._steps[signature] = step
        return step(state, batches)

    @contextmanager
    def _checking(self, state: State) -> Iterator[None]:
        self._ensure_teacher(state)
        with self._context.checks.activated(), checking_images():
            yield

    def _check_optimizer(self, method: Method) -> None:
        if not method.optimizer.traceable and (self._stacked or self._execution.cuda_graph):
            raise InputError(
                "This optimiser runs only eagerly, as those of torch.optim and timm do. So it "
                "cannot be stacked or captured in a CUDA graph. Turn that off, or use one of "
                "fnrobust.optim."
            )

    def _load_teacher(self, method: Method) -> Model | None:
        """The objective's teacher, whose function is kept for the steps."""
        teacher = teacher_of(method.objective, self._model)
        if teacher is not None:
            written_out = self._stacked and self._execution.compile
            self._context.findings.teacher = ModelPass(teacher.apply, written_out=written_out)
        return teacher

    def _ensure_teacher(self, state: State) -> None:
        """Load the teacher if `init` has not, because the state came from another trainer."""
        if state.objective.teacher is not None and self._context.findings.teacher is None:
            self._load_teacher(self._method_of(state))

    def _method_of(self, state: State) -> Method:
        return self._context.method(**self._first_member(state.settings))

    def _first_member(self, values: Tree) -> Tree:
        return tree.map(lambda t: t[0], values) if self._stacked else values

    def _context_for(self, batches: Batches) -> Context:
        """The context with the model's tuned form for such images, where there can be one."""
        x, axes = tree.leaves(batches)[0], 5 if self._stacked else 4
        form = PLAIN
        # The form is checked by running it, which cannot be done while tracing.
        if is_plain_eager() and isinstance(x, Tensor) and x.ndim == axes:
            form = self._tuning.form(tuple(x.shape[-3:]), x.device)
        if self._stacked and form.blocks:  # Those kernels do not run under vmap.
            form = PLAIN
        if self._context.attack_in_int8:
            require_int8(form)
        return replace(self._context, form=form)


def _signature(batches: Batches) -> tuple[object, ...]:
    """What a compiled or captured step is specific to."""
    tensors = [leaf for leaf in tree.leaves(batches) if isinstance(leaf, Tensor)]
    return type(batches), *((t.shape, t.dtype, t.device) for t in tensors)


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
