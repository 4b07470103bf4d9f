"""How alike two models' outputs are."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..attacks import cross_entropy
from ..errors import InputError
from ..models import admit
from .inputs.examples import Examples
from .inputs.model import Logits, device_of, true_float32


@torch.no_grad()
def agreement(
    first: Logits,
    second: Logits,
    x: Tensor,
    *,
    criterion: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
    batch_size: int = 256,
    device: torch.device | None = None,
) -> float:
    """The mean over the images of `criterion(first(x), softmax(second(x)))`, in inference mode.

    The default is the soft cross-entropy, so identical models give their entropy, and not zero.
    The images may be of any kind that `evaluate` takes. The models run on `device`, by default
    that of the first.
    """
    examples = Examples(x, torch.zeros(x.shape[0], dtype=torch.int64))
    device, total = device or device_of(first, examples.device), 0.0
    with true_float32(device):
        few = examples.images(torch.arange(min(examples.n, 2)), device)
        models = admit(first, few), admit(second, few)
        for rows in torch.arange(examples.n).split(batch_size):
            a, b = (model(examples.images(rows, device)) for model in models)
            if a.shape != b.shape:
                raise InputError(f"The models give {a.shape[1]} and {b.shape[1]} logits.")
            total += float(criterion(a, b.softmax(-1)).double().sum())
    return total / examples.n
