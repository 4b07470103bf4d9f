"""A matrix that is often sparse, since a unit of a convolution depends on few pixels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import tree

_DENSE = 0.3  # Above this share of nonzero entries, a dense product is quicker.


class Entries(NamedTuple):
    """The nonzero entries of a matrix."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def of(dense: Tensor, first_row: int = 0) -> Entries:
        rows, columns = dense.nonzero().unbind(1)
        return Entries(first_row + rows, columns, dense[rows, columns])


class _Sparse(NamedTuple):
    """Compressed rows. `embedding_bag` multiplies by them twice as fast as `torch.sparse` does."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def of(entries: Entries, height: int) -> _Sparse:
        rows, order = entries.rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(height, device=rows.device))
        return _Sparse(starts, entries.columns[order], entries.values[order])

    def __matmul__(self, x: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, x.contiguous(), self.starts, mode="sum", per_sample_weights=self.values
        )


class Matrix(NamedTuple):
    """A constant matrix, stored beside its transpose, which the gradient of a product needs."""

    itself: Tensor | _Sparse
    transposed: Tensor | _Sparse

    @staticmethod
    def of(entries: Entries, height: int, width: int) -> Matrix:
        rows, columns, values = entries
        if len(values) > _DENSE * height * width:
            dense = values.new_zeros(height, width).index_put((rows, columns), values)
            return Matrix(dense, dense.T)
        return Matrix(
            _Sparse.of(entries, height), _Sparse.of(Entries(columns, rows, values), width)
        )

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
