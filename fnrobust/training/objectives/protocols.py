"""What an objective and a metric are, for ours and a user's alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from ...models import Model
from ...torch_internals.tracing import replaceable
from ...tree import Tree
from ...tree.types import Batch, Key, Weights

Metrics = dict[str, Tensor]
"""Figures to log, by name."""

Memory = dict[str, Tensor]
"""Tensors with a row for each example, by name."""

Measure = Callable[[Callable[[Tensor], Tensor], Batch], Mapping[str, Tensor]]
"""A metric for validation: `measure(model, batch) -> {name: a value for each example}`."""


class Forward(Protocol):
    """The model at the step's weights, from images to logits of at least float32.

    In `prepare` it runs in inference mode unless `train` is true, and changes no running
    statistics either way. In `loss` it runs in training mode unless `train` is false, and
    each such call updates them.
    """

    def __call__(self, x: Tensor, *, train: bool = ...) -> Tensor: ...

    def features(
        self, x: Tensor, layer: str | None = None, *, train: bool = ...
    ) -> tuple[Tensor, Tensor]:
        """The logits, and from the same pass the input of a linear or convolution layer.

        By default that is the last one to be called, which is the classifier.
        """

    def with_statistics(self, x: Tensor) -> tuple[Tensor, Weights]:
        """In `loss`: the logits of a training pass, and the statistics that its batch norm used.

        They have the names of the running statistics, and the gradient flows through them.
        """

    @property
    def teacher(self) -> Forward:
        """The objective's frozen model. It runs in inference mode."""

    @property
    def model(self) -> Model:
        """The weights and the function themselves, for a loss that needs more than passes.

        Within `loss`, the gradient flows into `model.params`. Its `apply` runs in the weights' own
        precision, and the buffers that it returns are not kept.
        """


class Sizes(NamedTuple):
    """What an `Objective` may need to know to make its state.

    Attributes:
        examples: In the data set. It is None for data that can only be streamed.
        shape: Of one image, C×H×W.
        batch_size: The examples of a step, over all processes.
    """

    examples: int | None
    classes: int
    shape: tuple[int, ...]
    batch_size: int


@replaceable
class Objective(NamedTuple):
    """What a step minimises: two pure functions of `(forward, batch, key)`.

    `key` has an entry for each example. The other fields are for an objective that remembers
    things from step to step, or consults a second model. All that it keeps is in
    `state.objective`, so it is saved, resumed and stacked, and is the same on every process.

    Attributes:
        prepare: Returns the batch with `x_adv`. It runs once, at the unperturbed weights. It may
            also replace `batch.memory` with entries that have a row for each example. All of them
            reach `loss`.
        loss: Returns the loss of each example, and metrics with a value for each example. It may
            return a third value: new entries for the memory.
        memory: `memory(sizes) -> {name: an example's first value}`. The entries with these names
            are kept for each example of the data set. If an example comes twice in one batch,
            the values of its first place are kept.
        shared: `shared(sizes) -> tree`, the first value of a state that belongs to no example.
        update: `update(shared, memory) -> shared`, once after each step. Its `memory` has all the
            entries, kept or not, for the whole batch of all processes, in order.
        teacher: A module to freeze as `forward.teacher`, or "initial" for the model as it was
            before training.
        input_gradient: Add the entry "input_gradient" to the memory: the gradient of each example's
            loss with respect to its `x_adv`, from the backward pass that gives the weights'.
        replays: The loop gives each batch to this many steps in a row, so an epoch has that many
            times the steps. Steps from one multiple of it to the next augment alike.
        unaligned: The memory has entries shaped like an image, which need not line up with it
            after it is cropped, flipped or mixed anew. Otherwise a run refuses such augmentation.
    """

    prepare: Callable[[Forward, Batch, Key], Batch]
    loss: Callable[[Forward, Batch, Key], tuple[Any, ...]]
    memory: Callable[[Sizes], Memory] | None = None
    shared: Callable[[Sizes], Tree] | None = None
    update: Callable[[Tree, Memory], Tree] | None = None
    teacher: nn.Module | Model | Literal["initial"] | None = None
    input_gradient: bool = False
    replays: int = 1
    unaligned: bool = False


@replaceable
class ObjectiveState(NamedTuple):
    """What an `Objective` keeps from step to step.

    Attributes:
        memory: Tensors with a row for each example of the data set, by name.
        shared: The tree that belongs to no example, or None.
        teacher: The teacher's parameters and buffers, or None.
    """

    memory: Memory
    shared: Tree
    teacher: tuple[Weights, Weights] | None
