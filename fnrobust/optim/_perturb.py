"""Weight perturbation: the gradient is taken at w + ξ, and the optimiser applies it to w."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import random, tree
from ..errors import InputError, check_range
from ..parallel import World
from ..tree import Leaves, Scalar, Tree
from ..tree.types import Key
from ._arithmetic import add_scaled
from ._weight_noise import accumulate, squared_row_norms, weight_noise

GradFn = Callable[..., tuple[Tree, Any]]


class Perturbation(NamedTuple):
    """A way to turn one or two gradients, at nearby weights, into the gradient of a step.

    `grad_fn(params, batch, local=False) -> grads, aux` gives the gradient of the loss, unscaled
    and averaged over the processes, or this process's own if `local`. Its `aux` is a named
    tuple with the fields `buffers` and `metrics`, a dictionary.

    Attributes:
        init: `init(params) -> state`.
        apply: `apply(grad_fn, params, state, batch, key) -> grads, state, aux`, with the same
            key on every process. `aux` is that of the pass which updates running statistics.
            Where that is a clean pass, the other's "loss" is added as "perturbed_loss".
        batches: 1, or 2 if `batch` must be a pair of different batches.
    """

    init: Callable[[Tree], Tree]
    apply: Callable[[GradFn, Tree, Tree, Any, Key], tuple[Tree, Tree, Any]]
    batches: int = 1


def rwp(sigma: Scalar = 0.01) -> Perturbation:
    """Random weight perturbation (Li et al. 2024): `arwp` with `eta` = 0, and no state."""
    return arwp(sigma, eta=0.0)


def arwp(sigma: Scalar = 0.01, *, eta: float = 1.0, beta: float = 0.9) -> Perturbation:
    """Adaptive random weight perturbation (Li et al. 2024). It costs one gradient.

    The gradient is taken at the weights with `weight_noise`, which gives the formula and the two
    phases on their own.
    """
    noise = weight_noise(sigma, eta=eta, beta=beta)

    def apply(
        grad_fn: GradFn, params: Tree, state: Tree, batch: Any, key: Key
    ) -> tuple[Tree, Tree, Any]:
        grads, aux = grad_fn(noise.perturb(params, state, key), batch)
        return grads, noise.update(grads, state), aux

    return Perturbation(noise.init, apply)


def mixed_rwp(
    sigma: Scalar = 0.015,
    *,
    eta: float = 0.0,
    beta: float = 0.9,
    mix: float = 0.5,
    same_batch: bool = False,
    world: World | None = None,
) -> Perturbation:
    """m-RWP, or m-ARWP if `eta` is above 0 (Li et al. 2024). The noise is that of `arwp`.

    The gradient is (1 − mix)·∇L(w) on one batch plus mix·∇L(w + ξ) on another. The clean pass
    updates the running statistics, and the perturbed one updates F.

    Args:
        same_batch: Use one batch for both terms, which the authors did not.
        world: Use the parallel form, in which a process takes one gradient of its share of one
            batch: even ranks the clean one, and odd ranks a perturbed one with noise of their
            own. All get rank 0's running statistics. F, which the authors' parallel form lacks,
            is fed by the mean over the odd ranks, so that the state is the same everywhere.
    """
    noise = weight_noise(sigma, eta=eta, beta=beta)
    check_range("mix", mix, at_least=0, at_most=1)
    if world is not None:
        if same_batch:
            raise InputError("Parallel m-RWP gives each process its own data: turn off same_batch.")
        return _parallel(sigma, eta, beta, mix, world)

    def apply(
        grad_fn: GradFn, params: Tree, state: Tree, batch: Any, key: Key
    ) -> tuple[Tree, Tree, Any]:
        first, second = (batch, batch) if same_batch else batch
        clean, aux = grad_fn(params, first)
        noisy, noisy_aux = grad_fn(noise.perturb(params, state, key), second)
        flat, build = tree.flatten(clean)
        grads = add_scaled(Leaves(flat) * (1 - mix), Leaves(tree.leaves(noisy)), mix, reuse=True)
        state = noise.update(noisy, state)
        return build(grads.tensors), state, _with_perturbed_loss(aux, noisy_aux.metrics)

    return Perturbation(noise.init, apply, 1 if same_batch else 2)


def sam(rho: Scalar = 0.05, *, adaptive: bool = False) -> Perturbation:
    """Sharpness-aware minimisation (Foret et al. 2021). It costs two gradients.

    ξ = rho·g/‖g‖₂, with g the gradient at w and one norm over all tensors. The adaptive form
    (Kwon et al. 2021) has ξ = rho·w²·g/‖w·g‖₂, and wants a rho of about 2. The first pass
    updates the running statistics.
    """
    check_range("rho", rho, at_least=0)

    def apply(
        grad_fn: GradFn, params: Tree, state: Tree, batch: Any, key: Key
    ) -> tuple[Tree, Tree, Any]:
        grads, aux = grad_fn(params, batch)
        weights, build = tree.flatten(params)
        ascent = Leaves(tree.leaves(grads))
        if adaptive:
            ascent = ascent * Leaves(weights)
        ascent = ascent.apply("mul", rho / (tree.norm(ascent.tensors) + 1e-12))
        if adaptive:
            ascent = ascent.apply("mul", Leaves(weights), reuse=True)
        moved = [_move(w, step) for w, step in zip(weights, ascent.tensors, strict=True)]
        del grads, ascent
        grads, second = grad_fn(build(moved), batch)
        return grads, state, _with_perturbed_loss(aux, second.metrics)

    return Perturbation(lambda params: (), apply)


def awp(gamma: Scalar = 0.01) -> Perturbation:
    """Adversarial weight perturbation (Wu et al. 2020). It costs two gradients.

    Each tensor of rank 2 or more gets ξ = gamma·‖w‖₂·g/‖g‖₂, with g its gradient at w. The
    second pass updates the running statistics. Weight decay acts at w; the authors take it at
    w + ξ.
    """
    check_range("gamma", gamma, at_least=0)

    def ascend(w: Tensor, g: Tensor) -> Tensor:
        if w.ndim < 2:
            return w
        size = gamma * torch.linalg.vector_norm(w) / (torch.linalg.vector_norm(g) + 1e-20)
        return _move(w, g * size)

    def apply(
        grad_fn: GradFn, params: Tree, state: Tree, batch: Any, key: Key
    ) -> tuple[Tree, Tree, Any]:
        moved = tree.map(ascend, params, grad_fn(params, batch)[0])
        grads, aux = grad_fn(moved, batch)
        return grads, state, aux

    return Perturbation(lambda params: (), apply)


def _parallel(sigma: Scalar, eta: float, beta: float, mix: float, world: World) -> Perturbation:
    """m-RWP with the clean gradient on even ranks, and the perturbed one on odd ranks."""
    if world.size % 2:
        raise InputError(
            f"Parallel m-RWP needs an even number of processes, but has {world.size}. "
            "Use the sequential form, or 2, 4, … devices."
        )
    pairs = world.size // 2
    # Each rank's share of a mean over the clean ranks, and of one over the noisy ranks. Clean
    # ranks add noise of size zero, so that all ranks run the same operations.
    if world.rank % 2 == 0:
        sigma, gradient_share = sigma * 0, (1 - mix) / pairs
        clean_share, noisy_share = 1 / pairs, 0.0
    else:
        gradient_share = mix / pairs
        clean_share, noisy_share = 0.0, 1 / pairs
    noise = weight_noise(sigma, eta=eta, beta=beta)

    def apply(
        grad_fn: GradFn, params: Tree, state: Tree, batch: Any, key: Key
    ) -> tuple[Tree, Tree, Any]:
        moved = noise.perturb(params, state, random.fold(key, world.rank))
        grads, aux = grad_fn(moved, batch, local=True)
        squares = squared_row_norms(grads) if eta else ()
        grads, squares, clean_metrics, noisy_metrics, buffers = world.sum(
            (
                tree.scale(grads, gradient_share),
                tree.scale(squares, noisy_share),
                tree.scale(aux.metrics, clean_share),
                tree.scale(aux.metrics, noisy_share),
                aux.buffers if world.rank == 0 else tree.zeros_like(aux.buffers),
            )
        )
        aux = aux._replace(buffers=buffers, metrics=clean_metrics)
        return grads, accumulate(squares, state, beta), _with_perturbed_loss(aux, noisy_metrics)

    return Perturbation(noise.init, apply)


def _move(weight: Tensor, step: Tensor) -> Tensor:
    # When float16 overflows in the first pass, the second must still give a finite loss.
    return weight + step.nan_to_num(0.0, 0.0, 0.0)


def _with_perturbed_loss(aux: Any, perturbed: dict[str, Tensor]) -> Any:
    if "loss" not in perturbed:
        return aux
    return aux._replace(metrics={**aux.metrics, "perturbed_loss": perturbed["loss"]})
