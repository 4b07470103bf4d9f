"""What a step does, and all that it remembers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import unknown
from ..optim import Average, Perturbation, Preconditioner, Transform
from ..torch_internals.tracing import replaceable
from ..tree import Tree
from ..tree.types import Batch, Key, Weights
from .objectives.protocols import Metrics, Objective, StatefulObjective
from .precision import LossScale


@replaceable
class ObjectiveState(NamedTuple):
    """What a `StatefulObjective` keeps from step to step.

    Attributes:
        memory: Tensors with a row for each example of the data set, by name.
        teacher: The frozen model's parameters and buffers, or None.
    """

    memory: dict[str, Tensor]
    shared: Tree
    teacher: tuple[Weights, Weights] | None


@replaceable
class State(NamedTuple):
    """Everything that changes in training, as one tree of tensors.

    Attributes:
        ema: The averaged `(params, buffers)`, or None.
        loss_scale: None unless the precision is float16.
        step: The number of steps taken, those that float16 skipped included.
        key: Never changes. Each step folds its own number into it.
        settings: The 0-d tensors that the method is built from, such as the rate.
    """

    params: Weights
    buffers: Weights
    optimizer: Tree
    perturbation: Tree
    preconditioner: Tree
    ema: tuple[Weights, Weights] | None
    loss_scale: LossScale | None
    step: Tensor
    key: Key
    settings: dict[str, Tensor]

    @property
    def objective(self) -> "ObjectiveState | None":
        """What a `StatefulObjective` keeps. Only then is it a field, the eleventh."""
        return None

    def with_settings(self, **values: float | list[float]) -> "State":
        """The state with other settings: numbers, or for stacked states lists of them."""
        settings = dict(self.settings)
        for name, value in values.items():
            if name not in settings:
                raise unknown("setting", name, settings)
            new = torch.tensor(value, dtype=settings[name].dtype)
            settings[name] = new.to(self.key.device, non_blocking=True)
        return self._replace(settings=settings)


class _Extended(NamedTuple):
    params: Weights
    buffers: Weights
    optimizer: Tree
    perturbation: Tree
    preconditioner: Tree
    ema: tuple[Weights, Weights] | None
    loss_scale: LossScale | None
    step: Tensor
    key: Key
    settings: dict[str, Tensor]
    objective: ObjectiveState


@replaceable
class ExtendedState(_Extended, State):  # type: ignore[misc]
    """A `State` with the field `objective`. It is a type of its own, as programs unpack ten."""

    __slots__ = ()


class Method(NamedTuple):
    """The parts of a step. They run in this order:

    augment → attack → perturb → loss and gradient → hook → precondition → optimise → average

    Attributes:
        optimizer: Chain any clipping in front of it.
        augment: `augment(batch, key) -> batch`, on float images. The key is the same on every
            process; `batch.index` tells the examples apart.
        gradient_hook: `hook(grads, state, batch, metrics) -> grads`. It gets the unscaled
            gradient of all processes, the state before the step and the attacked batch.
    """

    objective: Objective | StatefulObjective
    optimizer: Transform
    perturbation: Perturbation | None = None
    preconditioner: Preconditioner | None = None
    ema: Average | None = None
    augment: Callable[[Batch, Key], Batch] | None = None
    gradient_hook: Callable[[Weights, State, Batch, Metrics], Weights] | None = None
