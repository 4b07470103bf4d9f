"""What an attack maximises, and one reading of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import tree
from ..errors import InputError
from ..goals import MISCLASSIFICATION, Goal, Loss
from ..torch_internals.tracing import replaceable
from ._softening import softened

Score: TypeAlias = Callable[[Tensor], Tensor]
"""From images (N×…) to a loss for each (N), which an attack maximises."""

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
        fooled: Whether the goal counts each point as broken.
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
        loss: `loss(logits, y)`, or with targets `loss(logits, y, target)`. By default it is the
            goal's cross-entropy, or its margin if it has none.
        target: The class to aim at for each example, or None.
        goal: What counts as broken, by default a wrong class.
        soften: Whether a reading may soften the model's gradient. See `Move.softening`.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        y: Tensor,
        *,
        loss: Loss | None = None,
        target: Tensor | None = None,
        goal: Goal | None = None,
        soften: bool = False,
    ) -> None:
        if goal is None:  # The compiler cannot trace an object that is an argument's default.
            goal = MISCLASSIFICATION
        self.model = model
        self.y = y
        self.loss = goal.loss("ce") if loss is None else loss
        self.target = target
        self.goal = goal
        self.soften = soften

    def __call__(self, z: Tensor) -> Tensor:
        return self.loss_of(self.model(z))

    def loss_of(self, logits: Tensor) -> Tensor:
        """The score of points for which the model gave these logits."""
        if self.target is None:
            return self.loss(logits, self.y)
        return self.loss(logits, self.y, self.target)

    def replace(
        self,
        *,
        model: Callable[[Tensor], Tensor] | None = None,
        loss: Loss | None = None,
        soften: bool | None = None,
    ) -> ModelScore:
        """The same score, but for what is given."""
        return ModelScore(
            self.model if model is None else model,
            self.y,
            loss=self.loss if loss is None else loss,
            target=self.target,
            goal=self.goal,
            soften=self.soften if soften is None else soften,
        )

    def read(self, z: Tensor, gradient: bool = True, softening: float = 0.0) -> Reading:
        """The loss at `z`, with the logits, the verdict and, if it is wanted, the gradient."""
        reading = self.read_raw(z, gradient, softening)
        return reading._replace(grad=without_nan(reading.grad)) if gradient else reading

    def read_raw(self, z: Tensor, gradient: bool = True, softening: float = 0.0) -> Reading:
        """As `read`, but NaN stays in the gradient."""
        model = softened(self.model, softening) if softening and self.soften else self.model

        def loss_and_logits(at: Tensor) -> tuple[Tensor, Tensor]:
            logits = model(at)
            return one_per_image(self.loss_of(logits), z), logits

        if gradient:
            loss, logits, grad = tree.value_and_grad(loss_and_logits, z)
            # To a caller's own derivative, what an attack reads is a constant.
            loss, logits, grad = loss.detach(), logits.detach(), grad.detach()
        else:
            with torch.no_grad():
                loss, logits = loss_and_logits(z)
            grad = None
        return Reading(loss, self.goal.broken(logits, self.y), grad, logits, self.y, self.target)


def read(score: Score, z: Tensor, gradient: bool, passes: int = 1, *, summed: bool = False) -> Any:
    """Any score at `z`, with its gradient if wanted, averaged over passes of a random model.

    Args:
        summed: Accept one number for the whole batch, as only its gradient will be used.
    """
    loss, grad = _read_once(score, z, gradient, summed)
    if passes == 1:
        return Reading(loss, grad=grad)
    for _ in range(passes - 1):
        next_loss, next_grad = _read_once(score, z, gradient, summed)
        loss = loss + next_loss
        if gradient:
            grad = grad + next_grad
    return Reading(loss / passes, grad=grad / passes if gradient else None)


def _read_once(score: Score, z: Tensor, gradient: bool, summed: bool) -> tuple[Tensor, Any]:
    def checked(at: Tensor) -> tuple[Tensor, None]:
        return one_per_image(score(at), z, summed), None

    if not gradient:
        with torch.no_grad():
            return checked(z)
    loss, _, grad = tree.value_and_grad(checked, z)
    return loss.detach(), without_nan(grad.detach())


def without_nan(grad: Tensor) -> Tensor:
    """The gradient with zero in place of NaN. Infinities stay, as their signs are of use."""
    return grad.nan_to_num(0.0, math.inf, -math.inf)


def one_per_image(values: Any, z: Tensor, summed: bool = False) -> Tensor:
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
