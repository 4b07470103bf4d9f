"""Training losses. Each maps logits and labels, hard or soft, to a loss for each example."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import InputError, check_range
from ...models.logits import logits_of

Criterion = Callable[[Tensor, Tensor], Tensor]
"""`criterion(logits, y) -> loss per example`, with y class numbers (N) or soft labels (N×K)."""


def cross_entropy() -> Criterion:
    """−Σ_k q_k log softmax(f)_k."""
    return lambda logits, y: F.cross_entropy(*matched(logits, y), reduction="none")


def binary_cross_entropy(*, threshold: float | None = None) -> Criterion:
    """The sigmoid cross-entropy of each logit against q_k, averaged over the classes.

    With a `threshold`, q_k becomes 1 above it and 0 elsewhere (Wightman et al. 2021).
    """
    check_range("threshold", threshold, at_least=0, below=1)

    def criterion(logits: Tensor, y: Tensor) -> Tensor:
        count = y.shape[0]
        if logits.numel() == count and y.numel() == count:  # One logit, and its target.
            logits, y = logits.reshape(-1, 1), y.reshape(-1, 1)
        else:
            logits, y = matched(logits, y)
        q = as_probabilities(y, logits)
        if threshold is not None:
            q = (q > threshold).to(q.dtype)
        return F.binary_cross_entropy_with_logits(logits, q, reduction="none").mean(-1)

    return criterion


def jensen_shannon(*, splits: int, weight: float = 12.0) -> Criterion:
    """AugMix's loss (Hendrycks et al. 2020): CE on view 0 + weight·mean_j KL(p_j ‖ mean p).

    The batch holds `splits` views of each image: all of view 0, then all of view 1, and so on.
    Each view is given the loss of its image.
    """
    check_range("splits", splits, at_least=2)
    check_range("weight", weight, at_least=0)

    def criterion(logits: Tensor, y: Tensor) -> Tensor:
        logits, y = matched(logits, y)
        if len(logits) % splits:
            raise InputError(f"A batch of {len(logits)} cannot hold {splits} views of each image.")
        count = len(logits) // splits
        log_p = logits.log_softmax(-1).unflatten(0, (splits, count))
        log_mixture = log_p.exp().mean(0).clamp(1e-7, 1).log()
        divergence = (log_p.exp() * (log_p - log_mixture)).sum(-1).mean(0)
        clean = F.cross_entropy(logits[:count], y[:count], reduction="none")
        return (clean + weight * divergence).repeat(splits)

    return criterion


def matched(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """N×K logits and their labels, from squeezed logits, a single logit, or N×1 labels."""
    logits = class_logits(logits, y)
    if y.ndim == 2 and y.shape[1] == 1:
        is_probability = y.is_floating_point() and logits.shape[1] == 2  # Of the second class.
        y = torch.cat([1 - y, y], 1) if is_probability else y[:, 0]
    if y.ndim == 1:
        y = y.long()
    return logits, y


def class_logits(logits: Tensor, like: Tensor) -> Tensor:
    """N×K logits, where `like` has N rows. A map of logits for each pixel stays as it is."""
    is_map = logits.ndim > 2 and max(logits.shape[2:]) > 1
    return logits if is_map else logits_of(logits, like)


def as_probabilities(y: Tensor, logits: Tensor, smoothing: float = 0.0) -> Tensor:
    """(1 − s)·q + s/K, where q is the soft label or the one-hot form of the hard one."""
    classes = logits.shape[-1]
    if y.ndim <= 1:
        y = y.unsqueeze(-1) == torch.arange(classes, device=y.device)
    q = y.to(logits.dtype)
    return q * (1 - smoothing) + smoothing / classes if smoothing else q


def as_classes(y: Tensor) -> Tensor:
    """The class of each label; of a soft one, its largest entry."""
    return y.argmax(-1) if y.ndim > 1 else y
