"""Goals for models that choose no single class: multi-label models and regressions."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError, check_range
from ..words import counted
from ._goal import Goal, Loss


class _AnyOutput(Goal):
    """Each output has a label of its own, and the example is broken if any of them is missed.

    Each of the boundaries in `margins` is a target. Stages that ask for a loss that the goal lacks
    climb the margin, as they are meant to here.
    """

    @abstractmethod
    def margins(self, outputs: Tensor, y: Tensor) -> Tensor: ...

    def margin(self, outputs: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
        margins = self.margins(outputs, y)
        return margins.amax(1) if target is None else margins.gather(1, target[:, None])[:, 0]

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.margins(outputs, y).argsort(dim=1, descending=True, stable=True)

    def has_loss(self, name: str, width: int, *, targeted: bool) -> bool:
        return True

    def correct(self, outputs: Tensor, y: Tensor) -> Tensor:
        if outputs.shape[1] > y.shape[1] and outputs[:, 0].any():  # It was no single output.
            raise _misfit(y, outputs.shape[1])
        return super().correct(outputs, y)

    def labels(self, given: Tensor, count: int) -> Tensor:
        """N×K floats, from those or from N numbers."""
        y = super().labels(given, count).reshape(count, -1).float()
        if not y.isfinite().all():
            raise InputError("Some of the labels are NaN or infinite. Leave those images out.")
        return y

    def check_labels(self, y: Tensor, width: int) -> None:
        may_be_single = width == 2 and y.shape[1] == 1
        if y.shape[1] != width and not may_be_single:
            raise _misfit(y, width)


@dataclass(frozen=True)
class MultiLabel(_AnyOutput):
    """Any one label is wrong. Labels are N×K, of 0 and 1.

    Attributes:
        threshold: The probability above which a label counts as present. The model may give logits,
            or their sigmoids.
    """

    threshold: float = 0.5
    reads = "logits"

    def __post_init__(self) -> None:
        check_range("The threshold", self.threshold, above=0, below=1)

    @property
    def name(self) -> str:
        return f"multi-label at {self.threshold:g}"

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        boundary = math.log(self.threshold / (1 - self.threshold))
        return (_own_outputs(outputs, y) - boundary) * (1 - 2 * y)

    @property
    def losses(self) -> Mapping[str, Loss]:
        return {"ce": _binary_cross_entropy}

    def labels(self, given: Tensor, count: int) -> Tensor:
        y = super().labels(given, count)
        others = y[(y != 0) & (y != 1)]
        if len(others):
            raise InputError(
                "A multi-label model needs a row of 0 and 1 for each image, with a column for each "
                f"output. But one label is {float(others[0]):g}."
            )
        return y


@dataclass(frozen=True)
class Regression(_AnyOutput):
    """Any output is further from its label than the tolerance. Labels are N or N×K numbers.

    Each output has two targets: too high, and too low.

    Attributes:
        tolerance: In the units of the outputs.
    """

    tolerance: float
    reads = "values"

    def __post_init__(self) -> None:
        check_range("The tolerance", self.tolerance, above=0)

    @property
    def name(self) -> str:
        return f"regression within {self.tolerance:g}"

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        errors = _own_outputs(outputs, y) - y
        return torch.cat([errors, -errors], 1) - self.tolerance


def _own_outputs(outputs: Tensor, y: Tensor) -> Tensor:
    """The outputs as the model gave them. A single one, z, arrives as [0, z]."""
    return outputs[:, -y.shape[1] :]


def _binary_cross_entropy(outputs: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    """The sum over the labels, or that of the target alone."""
    losses = torch.nn.functional.softplus(_own_outputs(outputs, y) * (1 - 2 * y))
    return losses.sum(1) if target is None else losses.gather(1, target[:, None])[:, 0]


def _misfit(y: Tensor, width: int) -> InputError:
    return InputError(
        f"The model has {counted(width, 'output')}, but each image has "
        f"{counted(y.shape[1], 'label')}. This goal needs a label for each output."
    )
