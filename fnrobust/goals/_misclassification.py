"""The usual goal: any wrong class."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import OTHER_TASKS, InputError
from ..words import counted
from ._goal import Goal, Loss
from ._losses import class_numbers, classes_for_dlr, cross_entropy, dlr, margin, predictions

LOSSES: dict[str, Loss] = {"ce": cross_entropy, "dlr": dlr, "margin": margin}
"""The losses that an attack can maximise, by name."""


@dataclass(frozen=True)
class Misclassification(Goal):
    """The likeliest class is not the label, or the logits are not numbers.

    Its targets are the wrong classes, the likeliest first.
    """

    def margin(self, outputs: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
        return margin(outputs, y, target)

    def broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        return predictions(outputs) != class_numbers(y, outputs.ndim)

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        ranked = outputs.argsort(dim=1, descending=True, stable=True)
        wrong = ranked != class_numbers(y)[:, None]
        return ranked[wrong].view(len(outputs), outputs.shape[1] - 1)

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs - outputs.gather(1, class_numbers(y)[:, None])

    @property
    def losses(self) -> Mapping[str, Loss]:
        return {"ce": cross_entropy, "dlr": dlr}

    def has_loss(self, name: str, width: int, *, targeted: bool) -> bool:
        if name == "dlr":
            return width >= classes_for_dlr(targeted=targeted)
        return super().has_loss(name, width, targeted=targeted)

    def labels(self, given: Tensor, count: int) -> Tensor:
        """Class numbers, from N or N×1 whole numbers or from one-hot rows."""
        y = given
        if y.ndim == 2 and y.shape[1] == 1:
            y = y[:, 0]
        elif y.ndim == 2 and _is_one_hot(y):
            y = y.int().argmax(1)
        has_fractions = y.is_floating_point() and bool((y != y.round()).any())
        if y.shape != (count,) or has_fractions:
            raise InputError(
                f"y must hold a class number for each image, {count} in all, but is {given.dtype} "
                f"of shape {tuple(given.shape)}. {OTHER_TASKS}"
            )
        return y.to(torch.int64, copy=True)

    def check_labels(self, y: Tensor, width: int) -> None:
        lowest, highest = int(y.min()), int(y.max())
        if lowest < 0 or highest >= width:
            raise InputError(
                f"The model has {counted(width, 'class')}, but the labels run from {lowest} to "
                f"{highest}."
            )


def _is_one_hot(y: Tensor) -> bool:
    return bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


MISCLASSIFICATION = Misclassification()
"""The default goal."""
