"""The one test of whether two ways of computing something agree, apart from rounding.

A speed-up is used only after its first result has passed `is_close` against the plain result.
"""

import math

import torch
from torch import Tensor

from .. import tree
from ..tree import Tree


def is_close(
    found: Tree, expected: Tree, tolerance: float, *, slack: float = 0.0, outliers: float = 0.0
) -> bool:
    """Whether each tensor has the expected shape, and ‖found - expected‖ ≤ tolerance·‖expected‖.

    Norms are compared, and not single entries, because rounding moves a few units across the kink
    of a ReLU. Their gradients then differ entirely, though nothing is wrong.

    Args:
        slack: A distance that is allowed in addition, such as the noise of a value near zero.
        outliers: The share of a tensor's entries, rounded up, that may differ by any amount.
    """
    found_leaves, expected_leaves = tree.leaves(found), tree.leaves(expected)
    if len(found_leaves) != len(expected_leaves):
        return False
    for ours, reference in zip(found_leaves, expected_leaves, strict=True):
        if ours.shape != reference.shape:
            return False
        allowed = tolerance * norm(reference) + slack
        if not distance(ours, reference, outliers=outliers) <= allowed:  # NaN fails too.
            return False
    return True


def norm(tensor: Tensor) -> float:
    """The Euclidean norm of the finite entries."""
    size = float(_as_vector(tensor).norm())
    return size if math.isfinite(size) else float(_finite(_as_vector(tensor)).norm())


def distance(found: Tensor, expected: Tensor, *, outliers: float = 0.0) -> float:
    """‖found - expected‖, without the share `outliers` of the entries that differ most.

    Where the expected entry is not finite, an entry that is not finite counts as zero. Anywhere
    else, it makes the distance infinite.
    """
    found, expected = _as_vector(found), _as_vector(expected)
    whole = float((found - expected).norm())
    if math.isfinite(whole) and not outliers:  # The usual case, in a fifth of the time.
        return whole
    found = torch.where(expected.isfinite(), found, _finite(found))
    gaps = (found - _finite(expected)).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    if outliers:
        kept = len(gaps) - math.ceil(outliers * len(gaps))
        gaps = gaps.sort().values[:kept]
    return float(gaps.norm())


def contrast(logits: Tensor) -> Tensor:
    """A number whose gradient tests every logit, and is not lost to a softmax or a batch norm."""
    weights = torch.arange(logits.numel(), device=logits.device).sin()
    return (logits * weights.view_as(logits)).sum()


def error_summary(error: BaseException) -> str:
    """The type of an error and the start of its message, to say why a speed-up was dropped."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    message = " ".join(lines[:2])[:300].rstrip(".")
    return f"{type(error).__name__}: {message}"


def _as_vector(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to_dense().flatten().to(dtype)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
