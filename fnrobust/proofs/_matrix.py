"""A matrix that is often sparse, since a unit of a convolution depends on few pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import tree

_DENSE = 0.3  # Above this share of nonzero entries, a dense product is quicker.


class Rows(NamedTuple):
    """The nonzero entries of some rows, in order, and how many of them each row has."""

    lengths: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def of(dense: Tensor) -> Rows:
        rows, columns = dense.nonzero().unbind(1)
        return Rows(dense.count_nonzero(1), columns, dense[rows, columns])

    def __matmul__(self, x: Tensor) -> Tensor:
        """On a CPU, this is twice as quick as `torch.sparse`."""
        starts = self.lengths.cumsum(0) - self.lengths
        return F.embedding_bag(
            self.columns, x.contiguous(), starts, mode="sum", per_sample_weights=self.values
        )


class Matrix(NamedTuple):
    """A constant matrix, stored beside its transpose, which the gradient of a product needs."""

    itself: Tensor | Rows
    transposed: Tensor | Rows

    @staticmethod
    def of(parts: Sequence[Rows], width: int) -> Matrix:
        itself = tree.map(lambda *each: torch.cat(each), *parts)
        lengths, columns, values = itself
        rows = torch.repeat_interleave(lengths)
        if len(values) > _DENSE * len(lengths) * width:
            dense = values.new_zeros(len(lengths), width).index_put((rows, columns), values)
            return Matrix(dense, dense.T)
        order = columns.argsort(stable=True)
        return Matrix(itself, Rows(columns.bincount(minlength=width), rows[order], values[order]))

    @property
    def T(self) -> Matrix:
        return Matrix(self.transposed, self.itself)

    def abs(self) -> Matrix:
        return tree.map(lambda each: each.abs() if each.is_floating_point() else each, self)

    def __matmul__(self, x: Tensor) -> Tensor:
        return _Product.apply(self, x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix.itself @ x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix.transposed @ grads[0]
