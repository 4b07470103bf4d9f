"""The goal of a targeted attack: one chosen class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError
from ..rows import TINY
from ..words import counted
from ._goal import Goal, Loss
from ._losses import at_least_float32, cross_entropy, predictions
from ._misclassification import MISCLASSIFICATION

# Both are shares of the standard deviation of an example's logits.
_TEMPERATURE = 0.15
_HEAD_START = 0.1


@dataclass(frozen=True)
class Targeted(Goal):
    """The likeliest class is the target. Any other class, right or wrong, is no success.

    The target t must pass every other class j. Steps on f_t − max f_j stall where two of those tie,
    so until it wins the margin is −‖(f_j − f_t)₊‖₂, which pushes on all that lead it. The loss "ce"
    is the cross-entropy at a temperature that follows the logits' spread, and in place of "dlr"
    stands the margin with a head start for the other classes.

    It takes class numbers, and gives attacks N×2 labels: each example's class, and its target.

    Attributes:
        target: A class number, or one for each example.
        target_name: What reports call the target. By default its number.
    """

    target: int | Sequence[int]
    target_name: str | None = None

    @property
    def name(self) -> str:
        if self.target_name is not None:
            return f"target {self.target_name}"
        return f"target {self.target}" if isinstance(self.target, int) else "given targets"

    def margin(self, outputs: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
        return _margin_over(_leads(outputs, y))

    def broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        return predictions(outputs) == y[:, 1]

    def correct(self, outputs: Tensor, y: Tensor) -> Tensor:
        return predictions(outputs) == y[:, 0]

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        return y[:, 1:].to(outputs.device)

    @property
    def losses(self) -> Mapping[str, Loss]:
        return {"ce": _tempered_cross_entropy, "dlr": _margin_with_head_start}

    def reported_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(outputs, y[:, 0])

    def labels(self, given: Tensor, count: int) -> Tensor:
        classes = MISCLASSIFICATION.labels(given, count)
        target = torch.as_tensor(self.target, device=classes.device)
        if target.is_floating_point() or target.shape not in ((), (count,)):
            raise InputError(
                f"The target must be a class number, or one for each image, {count} in all, but "
                f"is {target.dtype} of shape {tuple(target.shape)}."
            )
        return torch.stack([classes, target.long().expand(count)], 1)

    def true_labels(self, y: Tensor) -> Tensor:
        return y[:, 0].contiguous()

    def check_labels(self, y: Tensor, width: int) -> None:
        MISCLASSIFICATION.check_labels(y[:, 0], width)
        unknown = y[:, 1][(y[:, 1] < 0) | (y[:, 1] >= width)]
        if len(unknown):
            raise InputError(
                f"There is no class {int(unknown[0])} to aim at. The model has "
                f"{counted(width, 'class')}, from 0 to {width - 1}."
            )


def _leads(outputs: Tensor, y: Tensor) -> Tensor:
    """How far each class is ahead of the target, with −∞ for the target itself."""
    logits, target = at_least_float32(outputs), y[:, 1:]
    is_target = target == torch.arange(logits.shape[1], device=logits.device)
    return (logits - logits.gather(1, target)).masked_fill(is_target, -torch.inf)


def _margin_over(leads: Tensor) -> Tensor:
    largest = leads.amax(1)
    return -torch.where(largest > 0, torch.linalg.vector_norm(leads.relu(), dim=1), largest)


def _spread(outputs: Tensor) -> Tensor:
    return at_least_float32(outputs.detach()).std(1, keepdim=True) + TINY


def _tempered_cross_entropy(outputs: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    """As log odds, whose gradient has the same direction and cannot saturate."""
    temperature = _TEMPERATURE * _spread(outputs)
    return -temperature[:, 0] * (_leads(outputs, y) / temperature).logsumexp(1)


def _margin_with_head_start(outputs: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    return _margin_over(_leads(outputs, y) + _HEAD_START * _spread(outputs))
