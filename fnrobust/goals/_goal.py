"""The protocol of goals."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError

Loss: TypeAlias = Callable[..., Tensor]
"""`loss(outputs, y)`, or `loss(outputs, y, target)` in a run with a target: a number for each
example, which an attack maximises."""

Reads: TypeAlias = Literal["classes", "logits", "values"]
"""What a model's outputs are taken for. See `Goal.reads`."""


class Goal(ABC):
    """What an attacker wants of the model's outputs.

    The default is `Misclassification`. For another, write a subclass with `margin`, which is enough
    for every attack and suite. The other methods can make the attacks stronger.

    Every method takes a batch: the model's `outputs` (N×K), and labels `y` with a row for each
    example. What differs between examples belongs in `y`. `margin`, `margins`, `broken` and the
    losses run inside attacks, so they must not read a tensor's values on the host.

    Attributes:
        reads: What the outputs are. With "classes", the likeliest is the model's answer. With
            "logits", each answers a question of its own. In both, an evaluation undoes a final
            softmax or sigmoid. "values" are taken as they are.
    """

    reads: ClassVar[Reads] = "classes"

    @property
    def name(self) -> str:
        """What reports call it."""
        return type(self).__name__.lower()

    @abstractmethod
    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        """A differentiable number for each example, which is positive just where it is broken.

        A goal with `targets` takes a third argument, `target=None`, with one for each example.
        """

    def margin_toward(self, outputs: Tensor, y: Tensor, target: Tensor | None) -> Tensor:
        """`margin`, toward these targets if there are any. A subclass need not override this."""
        margin: Loss = self.margin
        return margin(outputs, y) if target is None else margin(outputs, y, target)

    def broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether each example is broken. A margin that is not a number counts as broken."""
        return ~(self.margin(outputs, y) <= 0)

    def correct(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether the model is right on each clean example. By default, if it is not broken."""
        return ~self.broken(outputs, y)

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The separate ways to break each clean example (N×T whole numbers), the nearest first.

        A targeted stage aims at each in turn. By default there are none, so such a stage runs once,
        without a target.
        """
        return torch.zeros(len(outputs), 0, dtype=torch.int64, device=outputs.device)

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The margin of each boundary (N×B), of which untargeted FAB heads for the nearest."""
        return self.margin(outputs, y)[:, None]

    @property
    def losses(self) -> Mapping[str, Loss]:
        """The losses that it has besides the margin, by name. Stages ask for "ce" and "dlr"."""
        return {}

    def has_loss(self, name: str, width: int, *, targeted: bool) -> bool:
        """Whether it has this loss for a model with `width` outputs."""
        return name == "margin" or name in self.losses

    def loss(self, name: str) -> Loss:
        """The loss of this name, or the margin if it has none."""
        return self.losses.get(name, self.margin)

    def reported_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss that reports give. By default it is "ce", or NaN if there is none."""
        if "ce" in self.losses:
            return self.losses["ce"](outputs, y)
        return outputs.new_full((len(outputs),), torch.nan)

    def labels(self, given: Tensor, count: int) -> Tensor:
        """The labels of `count` examples as the other methods take them, or else a refusal."""
        if given.shape[:1] != (count,):
            raise InputError(
                f"y must have a row for each image, {count} in all, but its shape is "
                f"{tuple(given.shape)}."
            )
        return given

    def true_labels(self, y: Tensor) -> Tensor:
        """The labels for a report: `y`, without anything that `labels` added."""
        return y

    def check_labels(self, y: Tensor, width: int) -> None:  # noqa: B027
        """Refuse labels that do not fit a model with `width` outputs. By default all do."""
