"""A softened gradient: the model's own values, with a derivative that sees past its kinks.

A ReLU's derivative is taken as sigmoid(a/w), where w is a share of the root mean square of the
example's activations in that layer. Rounding's is taken as 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .. import tree
from ..speed.quick import contrast
from .rows import axes
from .score import ModelScore, Reading, raw_reading

_IN_PLACE = {torch.relu_, Tensor.relu_}
_RELUS = {F.relu, torch.relu, Tensor.relu, *_IN_PLACE}
_ROUNDINGS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("round", "floor", "ceil", "trunc")
}


class Softened(NamedTuple):
    """The `look` of a move that wants a softened gradient, where the model has one."""

    width: float

    def __call__(self, score: ModelScore, z: Tensor) -> Reading:
        def model(at: Tensor) -> Tensor:
            with _Softening(self.width, len(at), _ROUNDINGS):
                return score.model(at)

        return raw_reading(
            ModelScore(model, score.y, loss=score.loss, target=score.target), z, True
        )


def can_soften(model: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether the model has something to soften, and gives its own gradient at a width of zero.

    One that recomputes its activations in the backward pass may not.
    """
    x = x[:4].lerp(x[:4].mean(), 0.01)  # A blank patch can sit exactly on a kink.
    mode = _Softening(1e-9, len(x), set())

    def softened(z: Tensor) -> tuple[Tensor, None]:
        with mode:
            return contrast(model(z)), None

    try:
        found = tree.value_and_grad(softened, x)[2]
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The model is anyone's code.
        return False
    expected = tree.value_and_grad(lambda z: (contrast(model(z)), None), x)[2]
    return mode.seen and bool((found - expected).norm() <= 0.05 * expected.norm())


class _Softening(TorchFunctionMode):
    def __init__(self, width: float, rows: int, roundings: set[Any]) -> None:
        super().__init__()
        self.width, self.rows, self.roundings, self.seen = width, rows, roundings, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _RELUS or func in _ROUNDINGS) and args and (a := args[0]).requires_grad:
            if func in _ROUNDINGS:
                self.seen = True
                if func in self.roundings:
                    return func(a.detach(), *args[1:], **kwargs) + (a - a.detach())
            elif a.ndim > 1 and len(a) == self.rows:
                self.seen = True
                return _Relu.apply(a, self.width, func in _IN_PLACE or kwargs.get("inplace"))
        return func(*args, **kwargs)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, width: float, in_place: bool) -> Tensor:
        length = torch.linalg.vector_norm(a, dim=axes(a), keepdim=True)
        scale = (a[0].numel() ** 0.5 / width) / length.clamp_min(1e-12)
        ctx.save_for_backward((a * scale).sigmoid_())
        if in_place:
            ctx.mark_dirty(a)
        return a.relu_() if in_place else a.relu()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0] * ctx.saved_tensors[0], None, None
