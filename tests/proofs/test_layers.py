"""A layer's linear bounds hold for all choices, and its cut is exact at a corner."""

import itertools

import pytest
import torch

from fnrobust.proofs._layers import Choices, Relus
from fnrobust.proofs._matrix import Matrix, Rows

CORNERS = torch.tensor([*itertools.product([-1.0, 1.0], repeat=6)]).double().T


def uniform(*shape):
    return 2 * torch.rand(shape, dtype=torch.float64) - 1


def unit(narrowing=1.0, slack=0.0):
    """One ReLU of six variables, its weights, and the variables' radii."""
    weight, radius = uniform(1, 6), uniform(6, 1).abs()
    matrix, reach = Matrix.of([Rows.of(weight)], 6), weight.abs() @ radius + slack
    bias = reach * uniform(1, 1)
    low, high = narrowing * (bias - reach), narrowing * (bias + reach)
    slack = torch.full_like(bias, slack)
    return Relus(matrix, matrix.abs(), bias, slack, reach, low, high), weight, radius


@pytest.mark.parametrize("side", [0, 1, -1])
@pytest.mark.parametrize("narrowing", [1.0, 0.5])
def test_all_choices_are_sound(side, narrowing):
    for _ in range(10):
        layer, weight, radius = unit(narrowing, slack=0.05)
        weights, sides = uniform(1, 200), torch.full((1, 200), side)
        choices = Choices(*(2 * uniform(3, 1, 200)).clamp(0, 1))
        point = (2 * uniform(6, 200)).clamp(-1, 1)
        coefficients, constant = layer.substitute(weights, sides, choices, point, radius)

        v = radius * torch.cat([CORNERS, uniform(6, 300)], 1)
        z = (weight @ v + layer.bias + 0.05 * uniform(1, 364).sign())[0]
        inside = (layer.low[0] <= z) & (z <= layer.high[0]) & (side * z >= 0)
        excess = coefficients.T @ v + constant[:, None] - weights.T * z.relu()
        assert (excess[:, inside] < 1e-12).all()


def test_the_cut_touches_the_relu_at_its_corner():
    layer, weight, radius = unit()
    ones, v = torch.ones(1, 64).double(), radius * CORNERS
    coefficients, constant = layer.substitute(
        -ones, 0 * ones, Choices(ones, ones, ones), CORNERS, radius
    )
    above = -(coefficients * v).sum(0) - constant
    torch.testing.assert_close(above, (weight @ v + layer.bias).relu()[0])


@pytest.mark.parametrize("share", [0.0, 0.1, 0.9])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_matrix_multiplies_as_a_dense_one(share, device):
    dense = (uniform(9, 7) * (torch.rand(9, 7) < share)).to(device)
    matrix, x = (
        Matrix.of([*map(Rows.of, dense.split(4))], 7),
        uniform(7, 3).to(device).requires_grad_(),
    )
    torch.testing.assert_close(matrix.abs() @ x, dense.abs() @ x)
    ours, theirs = (torch.autograd.grad((each @ x).square().sum(), x) for each in (matrix, dense))
    torch.testing.assert_close(ours, theirs)
