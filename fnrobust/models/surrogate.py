"""Values from one function with the gradient of another (BPDA; Athalye et al. 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..rows import finite_part
from .logits import tensor_of


class WithSurrogate(nn.Module):
    """Gives exactly what `function` gives, and in a backward pass the gradient of `surrogate`.

    By default the surrogate is the identity, which suits a step such as JPEG compression:
    `nn.Sequential(WithSurrogate(jpeg), network)`.
    """

    def __init__(
        self, function: Callable[[Tensor], Any], surrogate: Callable[[Tensor], Any] | None = None
    ) -> None:
        super().__init__()
        self.function = function
        self.surrogate = nn.Identity() if surrogate is None else surrogate

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            values = tensor_of(self.function(x.detach().clone()), x)
        if not needs_gradient(x):
            return values
        return values + gradient_alone(tensor_of(self.surrogate(x), x)).view(values.shape)


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def gradient_alone(values: Tensor) -> Tensor:
    """Zeros that have the gradient of `values`."""
    return finite_part(values - values.detach())
