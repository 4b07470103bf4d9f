"""What a few passes show of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .model import Logits


class Traits(NamedTuple):
    """What a few passes show of a model."""

    logits: Tensor
    randomised: bool
    dynamic: bool


class _AutogradWatch(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def inspect(model: Logits, x: Tensor) -> Traits:
    with _AutogradWatch() as watch:
        logits = model(x.clone())
    passes = torch.stack([logits, *(model(x.clone()) for _ in range(4))]).float()
    passes = passes.nan_to_num(0, 0, 0)
    directions = passes / (passes.norm(dim=-1, keepdim=True) + 1e-10)
    spread = (directions[:, None] - directions).norm(dim=-1).max()
    varied = (passes.argmax(-1) != passes[0].argmax(-1)).any()
    randomised = bool(varied | (spread > 1e-4))
    return Traits(logits.float().cpu(), randomised, watch.seen)
