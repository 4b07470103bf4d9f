"""The calls that make up a fused layer, and the gradient of one of them alone."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

Step = Literal["convolution", "normalization", "norm", "sum", "relu", "silu", "pool"]
"""The two calls that begin a layer, and those that can join one."""

Gradients = dict[str, Tensor | None]
"""By the names of a layer's fields, and under "previous" for the output of the step before."""


def pulled_back(
    function: Callable[..., Tensor], inputs: Gradients, grad: Tensor, wanted: set[str]
) -> Gradients:
    """Torch's own gradients of `function(*inputs.values())`, which can be differentiated again."""
    again = torch.is_grad_enabled()
    at: dict[str, Any] = dict(inputs)
    names = [name for name in inputs if name in wanted]
    with torch.enable_grad():
        for name, tensor in inputs.items():
            if tensor is not None and name in names:
                # An alias has no hooks, and no other input depends on it.
                connected = again and tensor.requires_grad
                at[name] = tensor.view_as(tensor) if connected else tensor.detach().requires_grad_()
        output = function(*at.values())
    found = torch.autograd.grad(output, [at[name] for name in names], grad, create_graph=again)
    return dict(zip(names, found, strict=True))
