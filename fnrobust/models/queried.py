"""Wrappers for a model that is only queried: counting what it is sent, and reading its labels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from .logits import rows_of

Model = Callable[[Tensor], Any]


class Meter:
    """Counts the images that are sent to a model."""

    def __init__(self) -> None:
        self.sent = 0

    def around(self, model: Model) -> Model:
        """The model, with every pass counted."""

        def counted(outputs_of: Model, x: Tensor) -> Any:
            self.sent += len(x)
            return outputs_of(x)

        return _wrapped(model, counted)


def as_one_hot(model: Model, classes: int) -> Model:
    """A model that gives a class number for each image, as one that gives one-hot rows."""

    def one_hot(outputs_of: Model, x: Tensor) -> Tensor:
        numbers = rows_of(outputs_of(x), x).detach()
        rows = numbers == torch.arange(classes, device=numbers.device)
        if not rows.any(1).all():
            raise InputError(
                f"The model gave the class {float(numbers[~rows.any(1)][0]):g}, but only 0 to "
                f"{classes - 1} are known. Name all its classes with --classes."
            )
        return rows.float()

    return _wrapped(model, one_hot)


def _wrapped(model: Model, call: Callable[[Model, Tensor], Any]) -> Model:
    """`call(model, x)`. A module stays one, so that it is moved and put into inference mode."""
    return _Wrapped(model, call) if isinstance(model, nn.Module) else lambda x: call(model, x)


class _Wrapped(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[Model, Tensor], Any]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, x: Tensor) -> Any:
        return self.call(self.model, x)
