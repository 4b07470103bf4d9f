"""The noise of random weight perturbation, in its two phases: before the gradient and after it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .. import tree
from ..errors import check_range
from ..tree import Leaves, Scalar, Tree
from ..tree.types import Key
from ._arithmetic import add_scaled, row_norms
from ._gaussian import normal_like
from ._rows import Rows


class WeightNoise(NamedTuple):
    """The two phases of ARWP, for a loop of your own.

        noisy = noise.perturb(params, state, key)
        _, _, grads = tree.value_and_grad(loss_fn, noisy)
        state = noise.update(grads, state)

    Then apply `grads` to `params`. Those were never changed, so there is no noise to take back.

    Attributes:
        init: `init(params) -> state`.
        perturb: `perturb(params, state, key) -> noisy params`.
        update: `update(grads, state) -> state`, with the gradient at the noisy parameters.
    """

    init: Callable[[Tree], Tree]
    perturb: Callable[[Tree, Tree, Key], Tree]
    update: Callable[[Tree, Tree], Tree]


def weight_noise(sigma: Scalar = 0.01, *, eta: float = 1.0, beta: float = 0.9) -> WeightNoise:
    """The noise of adaptive random weight perturbation (Li et al. 2024).

    Each entry of a row j, which is a slice along the first axis, gets Gaussian noise of standard
    deviation sigma·‖wⱼ‖₂/√(1 + eta·Fⱼ), and afterwards Fⱼ ← beta·Fⱼ + ‖gⱼ‖₂². A vector has one
    norm, and an F for each entry. The authors keep an F for every weight but read only its row
    sums, so the state here holds just those. With `eta` = 0 this is RWP, and the state is empty.
    """
    check_range("sigma", sigma, at_least=0)
    check_range("eta", eta, at_least=0)
    check_range("beta", beta, at_least=0, at_most=1)

    def init(params: Tree) -> Tree:
        return tree.zeros_like(squared_row_norms(params)) if eta else ()

    def perturb(params: Tree, state: Tree, key: Key) -> Tree:
        flat, build = tree.flatten(params)
        rows = Rows(flat)
        weights = rows.join(flat)
        draws = rows.join(normal_like(key, flat))
        deviation = Leaves([row_norms(w) for w in weights]).apply("mul", sigma)
        if eta:
            fisher = Leaves(rows.join(tree.leaves(state)))
            deviation = (fisher * eta + 1.0).apply("rsqrt") * deviation
        noisy = Leaves(weights).apply("addcmul", Leaves(draws), deviation)
        return build(rows.split(noisy.tensors))

    def update(grads: Tree, state: Tree) -> Tree:
        return accumulate(squared_row_norms(grads), state, beta) if eta else ()

    return WeightNoise(init, perturb, update)


def squared_row_norms(grads: Tree) -> Tree:
    """‖gⱼ‖₂² for each row of a matrix or kernel, and the square of each entry of a vector."""
    flat, build = tree.flatten(grads)
    matrices = [g for g in flat if g.ndim > 1]
    rows = Rows(matrices)
    matrix_norms = iter(rows.split([row_norms(g) for g in rows.join(matrices)]))
    norms = Leaves([next(matrix_norms) if g.ndim > 1 else g for g in flat])
    return build((norms * norms).tensors)


def accumulate(squares: Tree, fisher: Tree, beta: float) -> Tree:
    """beta·fisher + squares."""
    flat, build = tree.flatten(squares)
    return build(add_scaled(Leaves(flat), Leaves(tree.leaves(fisher)), beta).tensors)
