"""What an attack maximises, and one reading of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import tree
from ..errors import InputError
from ..torch_internals.tracing import replaceable
from ._losses import class_numbers, cross_entropy

Score: TypeAlias = Callable[[Tensor], Tensor]
"""From images (N×…) to a loss for each (N), which an attack maximises."""

Loss: TypeAlias = Callable[..., Tensor]

RIGHT_CALL = (
    "An attack is called as attack(score, x, key), where score(z) gives a loss for each image. "
    "To attack a model, call attacks.perturb(attack, model, x, y)."
)


@replaceable
class Reading(NamedTuple):
    """What the model says of a batch of points.

    Evaluation and any `ModelScore` fill in every field. A plain score gives only the loss and
    its gradient.

    Attributes:
        loss: The loss of each point (N).
        fooled: Whether the model gets each point wrong, or gives it logits that are not numbers.
        grad: The loss's gradient with zero in place of NaN, or None if the move asked for none.
        logits: The model's outputs (N×K).
        y: The labels.
        target: The class that each run aims at, or None.
    """

    loss: Tensor
    fooled: Tensor | None = None
    grad: Any = None
    logits: Any = None
    y: Any = None
    target: Tensor | None = None


class ModelScore:
    """The score `loss(model(z), y)`, which also shows an attack its parts.

    `perturb` and evaluation give one to an attack, which may then read `score.model(z)` for the
    logits and `score.y` for the labels, and build a loss of its own from them.

    Attributes:
        model: From images to logits.
        y: The labels.
        loss: `loss(logits, y)`, or with targets `loss(logits, y, target)`.
        target: The class to aim at for each example, or None.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        y: Tensor,
        *,
        loss: Loss = cross_entropy,
        target: Tensor | None = None,
    ) -> None:
        self.model, self.y, self.loss, self.target = model, y, loss, target

    def __call__(self, z: Tensor) -> Tensor:
        return self._of(self.model(z))

    def read(self, z: Tensor, gradient: bool = True) -> Reading:
        """The loss at `z`, with the logits, the verdict and, if it is wanted, the gradient."""
        reading = raw_reading(self, z, gradient)
        return reading._replace(grad=without_nan(reading.grad)) if gradient else reading

    def _of(self, logits: Tensor) -> Tensor:
        if self.target is None:
            return self.loss(logits, self.y)
        return self.loss(logits, self.y, self.target)


def raw_reading(score: ModelScore, z: Tensor, gradient: bool) -> Reading:
    """A reading whose gradient may hold NaN."""

    def value(at: Tensor) -> tuple[Tensor, Tensor]:
        logits = score.model(at)
        return one_each(score._of(logits), z), logits

    if gradient:
        # To a caller's own derivative, what an attack reads is a constant.
        loss, logits, grad = (part.detach() for part in tree.value_and_grad(value, z))
    else:
        with torch.no_grad():
            (loss, logits), grad = value(z), None
    fooled = predictions(logits) != class_numbers(score.y, logits.ndim)
    return Reading(loss, fooled, grad, logits, score.y, score.target)


def predictions(logits: Tensor) -> Tensor:
    """The likeliest classes, with −1 where the logits hold NaN or +∞ and so name no class."""
    top, classes = logits.max(-1)
    return torch.where(top < math.inf, classes, -1)


def read(score: Score, z: Tensor, gradient: bool, passes: int = 1, *, summed: bool = False) -> Any:
    """The score at `z`, with its gradient if wanted, averaged over passes of a random model.

    Args:
        summed: Accept one number for the whole batch, as only its gradient will be used.
    """
    loss, grad = _read_once(score, z, gradient, summed)
    for _ in range(passes - 1):
        more, more_grad = _read_once(score, z, gradient, summed)
        loss, grad = loss + more, grad + more_grad if gradient else None
    if passes > 1:
        loss, grad = loss / passes, grad / passes if gradient else None
    return Reading(loss, None, grad)


def _read_once(score: Score, z: Tensor, gradient: bool, summed: bool) -> tuple[Tensor, Any]:
    if gradient:
        loss, _, grad = tree.value_and_grad(lambda at: (one_each(score(at), z, summed), None), z)
        return loss.detach(), without_nan(grad.detach())
    with torch.no_grad():
        return one_each(score(z), z, summed), None


def without_nan(grad: Tensor) -> Tensor:
    return grad.nan_to_num(0.0, math.inf, -math.inf)


def one_each(values: Any, z: Tensor, summed: bool = False) -> Tensor:
    """A score's result as one number for each image, or else a refusal."""
    if not isinstance(values, Tensor):
        raise TypeError(f"The score gave {type(values).__name__}, not a tensor. {RIGHT_CALL}")
    if values.shape == z.shape[:1]:
        return values
    if values.numel() == z.shape[0]:
        return values.reshape(-1)
    if values.ndim == 2 and values.shape[0] == z.shape[0]:
        raise TypeError(f"The score gave {values.shape[1]} numbers for each image. {RIGHT_CALL}")
    if summed:
        return values
    raise InputError(
        f"The score must give a number for each of the {z.shape[0]} images, but gave the shape "
        f"{tuple(values.shape)}. Leave out the mean or the sum, as with reduction='none'."
    )
