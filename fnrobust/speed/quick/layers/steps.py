"""The calls that make up a fused layer, and the gradient of one of them alone."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Step = Literal["convolution", "normalization", "folded_norm", "residual", "relu", "silu", "pool"]
"""The two calls that begin a layer, and those that can join one."""

Gradients = dict[str, Tensor | None]
"""By the names of a layer's fields, and under "previous" for the output of the step before."""


class StepId(NamedTuple):
    """Names a call in a way that is the same in each pass of a model."""

    convolutions_so_far: int
    step: Step


def autograd_gradients(
    function: Callable[..., Tensor], inputs: Gradients, grad: Tensor, wanted: set[str]
) -> Gradients:
    """Torch's own gradients of `function(*inputs.values())`, which can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    arguments: dict[str, Any] = dict(inputs)
    names = [name for name in inputs if name in wanted]
    with torch.enable_grad():
        for name in names:
            tensor = arguments[name]
            if create_graph and tensor.requires_grad:
                # An alias has no hooks, and no other input depends on it.
                arguments[name] = tensor.view_as(tensor)
            else:
                arguments[name] = tensor.detach().requires_grad_()
        output = function(*arguments.values())
    leaves = [arguments[name] for name in names]
    found = torch.autograd.grad(output, leaves, grad, create_graph=create_graph)
    return dict(zip(names, found, strict=True))
