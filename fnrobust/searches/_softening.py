"""A softened gradient: the model's own values, with a derivative that sees past its kinks.

A ReLU's derivative is taken as sigmoid(a/w), where w is a share of the root mean square of the
example's activations in that layer. Rounding's is taken as 1. Models call these as functions as
often as through modules, so the calls themselves are intercepted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import tree
from ..rows import row_axes
from ..speed.check import contrast
from ..speed.memory import is_out_of_memory
from ..torch_internals.intercept import Intercept

_IN_PLACE_RELUS = {torch.relu_, Tensor.relu_}
_RELUS = {F.relu, torch.relu, Tensor.relu, *_IN_PLACE_RELUS}
_ROUNDINGS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("round", "floor", "ceil", "trunc")
}


def softened(model: Callable[[Tensor], Tensor], width: float) -> Callable[[Tensor], Tensor]:
    """The model, with its kinks softened over this share of their activations' size."""

    def forward(z: Tensor) -> Tensor:
        with Intercept(_Softening(width, len(z), through_rounding=True)):
            return model(z)

    return forward


def can_soften(model: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether the model has something to soften, and gives its own gradient at a width of zero.

    One that recomputes its activations in the backward pass may not.
    """
    x = x[:4].lerp(x[:4].mean(), 0.01)  # A blank patch can sit exactly on a kink.
    softening = _Softening(1e-9, len(x), through_rounding=False)

    def plain(z: Tensor) -> tuple[Tensor, None]:
        return contrast(model(z)), None

    def barely_softened(z: Tensor) -> tuple[Tensor, None]:
        with Intercept(softening):
            return plain(z)

    try:
        _, _, found = tree.value_and_grad(barely_softened, x)
    except Exception as error:  # The model is anyone's code.
        if is_out_of_memory(error):
            raise
        return False
    _, _, expected = tree.value_and_grad(plain, x)
    return softening.saw_kink and bool((found - expected).norm() <= 0.05 * expected.norm())


class _Softening:
    """Replaces the derivatives of ReLUs, and if asked those of rounding, for a batch of `rows`."""

    def __init__(self, width: float, rows: int, *, through_rounding: bool) -> None:
        self.width = width
        self.rows = rows
        self.through_rounding = through_rounding
        self.saw_kink = False

    def __call__(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        has_kink = func in _RELUS or func in _ROUNDINGS
        if not (has_kink and args and args[0].requires_grad):
            return func(*args, **kwargs)
        a = args[0]
        if func in _ROUNDINGS:
            self.saw_kink = True
            if self.through_rounding:
                return func(a.detach(), *args[1:], **kwargs) + (a - a.detach())
        elif a.ndim > 1 and len(a) == self.rows:
            self.saw_kink = True
            in_place = func in _IN_PLACE_RELUS or kwargs.get("inplace")
            return _SoftenedRelu.apply(a, self.width, in_place)
        return func(*args, **kwargs)


class _SoftenedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, width: float, in_place: bool) -> Tensor:
        length = torch.linalg.vector_norm(a, dim=row_axes(a), keepdim=True)
        scale = (a[0].numel() ** 0.5 / width) / length.clamp_min(1e-12)
        ctx.save_for_backward((a * scale).sigmoid_())
        if in_place:
            ctx.mark_dirty(a)
            return a.relu_()
        return a.relu()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (slope,) = ctx.saved_tensors
        return grads[0] * slope, None, None
