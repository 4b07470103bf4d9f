"""Whether a caller is taking a derivative through the code that is running."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def derivative_transforms() -> int:
    """How many of `torch.func.grad`, `vjp`, `jvp` and their like are active. 0 while compiling."""
    if torch.compiler.is_compiling():
        return 0
    functorch = torch._C._functorch
    kinds = functorch.TransformType.Grad, functorch.TransformType.Jvp
    return sum(each.key() in kinds for each in functorch.get_interpreter_stack() or ())


def is_differentiated(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd follows any of these tensors, or torch.func or forward mode may."""
    if forward_ad._current_level >= 0 or derivative_transforms():
        return True
    if torch.compiler.is_compiling():  # It misreads the inputs of a transform, but not their views.
        tensors = [t.view_as(t) for t in tensors]
    return torch.is_grad_enabled() and any([t.requires_grad for t in tensors])  # noqa: C419
