"""Losses of a classifier for an attack to maximise, one for each example.

They are computed in float32 or better. Labels are class numbers (N or N×1) or soft labels (N×K).
Only `cross_entropy` uses all of a soft label; the others take its likeliest class.
"""

import math

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..rows import TINY, row_keys
from ..torch_internals.tracing import is_plain_eager
from ..tree.types import Key


def cross_entropy(logits: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    """−Σ q·log softmax(f), or with a target the logarithm of that class's probability."""
    log_p = at_least_float32(logits).log_softmax(-1)
    if target is not None:
        return _of_class(log_p, target)
    if y.ndim == logits.ndim and y.shape[-1] > 1:
        return -(_savable(y) * log_p).sum(-1)
    return -_of_class(log_p, y)


def kl(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(softmax(clean_logits) ‖ softmax(logits)), as TRADES uses. Finite for large logits."""
    log_p = at_least_float32(clean_logits).log_softmax(-1)
    log_q = at_least_float32(logits).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def margin(logits: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    """f_t − f_y, where t is `target` or else the best wrong class. Positive means fooled."""
    logits, y = at_least_float32(logits), class_numbers(y, logits.ndim)
    if target is not None:
        return _of_class(logits, target) - _of_class(logits, y)
    own = y.unsqueeze(-1) == torch.arange(logits.shape[-1], device=y.device)
    return logits.masked_fill(own, -math.inf).max(-1).values - _of_class(logits, y)


def dlr(logits: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    """The difference of logits ratio (Croce & Hein 2020), which ignores the logits' scale.

    It is `margin` over f₍₁₎ − f₍₃₎, or with a target over f₍₁₎ − (f₍₃₎ + f₍₄₎)/2, where
    f₍₁₎ ≥ f₍₂₎ ≥ … are the sorted logits.
    """
    needed = classes_for_dlr(targeted=target is not None)
    if logits.shape[-1] < needed:
        raise InputError(
            f"The DLR loss needs {needed} classes, but there are {logits.shape[-1]}. "
            "Use the margin or the cross-entropy."
        )
    top = at_least_float32(logits).topk(needed).values
    return margin(logits, y, target) / (top[..., 0] - top[..., 2:].mean(-1) + TINY)


def classes_for_dlr(*, targeted: bool) -> int:
    """The fewest classes for which the DLR loss is defined."""
    return 4 if targeted else 3


def predictions(logits: Tensor) -> Tensor:
    """The likeliest classes, with −1 where the logits hold NaN or +∞ and so name no class."""
    top, classes = logits.max(-1)
    return torch.where(top < math.inf, classes, -1)


def random_targets(key: Key, y: Tensor, classes: int) -> Tensor:
    """A class for each example, drawn uniformly from those that are not its own."""
    if classes < 2:
        raise InputError(f"A targeted attack needs 2 classes, but there are {classes}.")
    return (class_numbers(y) + 1 + random.randint(row_keys(key, y), classes - 1)) % classes


def at_least_float32(logits: Tensor) -> Tensor:
    return logits if logits.dtype == torch.float64 else logits.float()


def class_numbers(y: Tensor, axes: int = 2) -> Tensor:
    """Labels in any of their forms as class numbers, for logits with this many axes."""
    if y.ndim < axes:
        return y.long()
    return y.squeeze(-1).long() if y.shape[-1] == 1 else y.argmax(-1)


def _savable(y: Tensor) -> Tensor:
    """Autograd cannot keep labels that were made under `torch.inference_mode()`."""
    return y.clone() if is_plain_eager() and y.is_inference() else y


def _of_class(values: Tensor, index: Tensor) -> Tensor:
    index = _savable(class_numbers(index, values.ndim))
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)
