"""The `State` of training, and the `Method` that leads from one state to the next."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import unknown
from ..optim import Average, Perturbation, Preconditioner, Transform
from ..torch_internals.tracing import replaceable
from ..tree import Tree
from ..tree.types import Batch, Key, Weights
from .loss_scale import LossScale
from .objectives.protocols import Metrics, Objective, ObjectiveState


@replaceable
class State(NamedTuple):
    """Everything that changes in training, as one tree of tensors.

    Attributes:
        ema: The averaged `(params, buffers)`, or None.
        loss_scale: None unless the precision is float16.
        step: The number of steps taken, those that float16 skipped included.
        key: Never changes. Each step folds its own number into it.
        settings: The 0-d tensors that the method is built from, such as the rate.
        objective: What the objective keeps from step to step. For most it holds no tensor.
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
    objective: ObjectiveState

    def with_settings(self, **values: float | list[float]) -> "State":
        """The state with other settings: numbers, or for stacked states lists of them."""
        settings = dict(self.settings)
        for name, value in values.items():
            if name not in settings:
                raise unknown("setting", name, settings)
            new = torch.tensor(value, dtype=settings[name].dtype)
            settings[name] = new.to(self.key.device, non_blocking=True)
        return self._replace(settings=settings)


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

    objective: Objective
    optimizer: Transform
    perturbation: Perturbation | None = None
    preconditioner: Preconditioner | None = None
    ema: Average | None = None
    augment: Callable[[Batch, Key], Batch] | None = None
    gradient_hook: Callable[[Weights, State, Batch, Metrics], Weights] | None = None
