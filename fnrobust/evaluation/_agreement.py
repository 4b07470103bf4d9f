"""How alike two models' outputs are."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import InputError
from ..goals import MISCLASSIFICATION, cross_entropy
from ..models import check_model
from ..threats import linf
from .inputs.examples import Examples
from .inputs.model import device_of, true_float32
from .inputs.outputs import Logits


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
    examples = Examples(x, torch.zeros(x.shape[0])).under(linf(0.0), MISCLASSIFICATION)
    device = device or device_of(first, examples.device)
    total = 0.0
    with true_float32(device):
        few = examples.first(2, device)
        first, second = check_model(first, few), check_model(second, few)
        if first.classes != second.classes:
            raise InputError(f"The models give {first.classes} and {second.classes} logits.")
        for batch in examples.batches(torch.arange(examples.n), batch_size, device):
            total += float(criterion(first(batch), second(batch).softmax(-1)).double().sum())
    return total / examples.n
