"""Joining tensors whose rows have one shape, for work on rows that has no foreach kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals.tracing import is_plain_eager


class Rows:
    """Joins matrices and kernels along their first axis, and stacks vectors of one length.

    The launches of a GPU then follow the number of shapes, and not the depth of the model. On a
    CPU, or under the compiler, the copies would only cost time, and each tensor stays alone.
    """

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.like = like
        groups: dict[Any, list[int]] = {}
        for i, t in enumerate(like):
            if t.ndim > 0 and t.is_cuda and is_plain_eager():
                row_shape = t.shape[1:] if t.ndim > 1 else t.shape
                groups.setdefault((t.dtype, t.ndim, row_shape), []).append(i)
            else:
                groups[i] = [i]
        self.groups = list(groups.values())

    def join(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One tensor for each group, from tensors that have as many rows as the first ones."""
        joined = []
        for group in self.groups:
            parts = [tensors[i] for i in group]
            if len(parts) == 1:
                joined.append(parts[0])
            elif parts[0].ndim == 1:
                joined.append(torch.stack(parts))
            else:
                joined.append(torch.cat(parts))
        return joined

    def split(self, joined: Sequence[Tensor]) -> list[Tensor]:
        """The inverse of `join`. The results are views."""
        result = list(self.like)
        for group, whole in zip(self.groups, joined, strict=True):
            parts: Sequence[Tensor] = [whole]
            if len(group) > 1 and self.like[group[0]].ndim == 1:
                parts = whole.unbind()
            elif len(group) > 1:
                parts = whole.split([len(self.like[i]) for i in group])
            for i, part in zip(group, parts, strict=True):
                result[i] = part
        return result
