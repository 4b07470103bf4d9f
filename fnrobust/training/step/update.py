"""The last stages of a step: from the attacked batch to the next state."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ... import tree
from ...tree import Tree
from ...tree.memory import overwrite
from ...tree.types import Batch, Key, Weights
from .._state import State
from ..frozen import with_frozen, without_frozen
from ..loss_scale import next_scale
from ..objectives.memory import write_back
from ..objectives.protocols import Memory, Metrics
from .context import Context
from .gradient import Aux, PartGradient, local_gradient, mean_over_processes


class Updated(NamedTuple):
    """The next state, in which what the objective keeps is not yet written.

    Attributes:
        finite: With float16, whether the gradient was finite, and so the step was taken.
    """

    state: State
    metrics: Metrics
    finite: Tensor | None


def descend(
    context: Context,
    gradient: PartGradient,
    update: Callable[..., Updated],
    state: State,
    batches: list[Batch],
    model_key: Key,
    noise_key: Key,
) -> tuple[Updated, list[Memory]]:
    """Perturb the weights, take the gradient and update. Also returns each batch's memory."""
    method = context.method(**state.settings)
    record = method.preconditioner is not None and method.preconditioner.needs_captures
    memories: dict[int, Memory] = {}

    def grad_fn(params: Weights, batch: Batch, local: bool = False) -> tuple[Weights, Aux]:
        grads, aux = local_gradient(context, gradient, state, params, batch, model_key, record)
        is_second = len(batches) > 1 and batch.index is batches[1].index
        number = 1 if is_second else 0
        if number not in memories:  # Of several passes over a batch, the first is remembered.
            memories[number] = aux.memory
        return (grads, aux) if local else mean_over_processes(context, grads, aux, state.buffers)

    if method.perturbation is None:
        # The gradient gets no name here, so that `update` can free it.
        updated = update(state, batches[0], *grad_fn(state.params, batches[0]), None)
    else:
        given = batches[0] if len(batches) == 1 else (batches[0], batches[1])
        grads, perturbation, aux = method.perturbation.apply(
            grad_fn, state.params, state.perturbation, given, noise_key
        )
        updated = update(state, batches[0], grads, aux, perturbation)
    return updated, [memories.get(number, {}) for number in range(len(batches))]


def apply_gradient(
    context: Context, state: State, batch: Batch, grads: Weights, aux: Aux, perturbation: Tree
) -> Updated:
    """Call the gradient hook, precondition, optimise, and average the weights."""
    method, metrics = context.method(**state.settings), aux.metrics
    finite = None if state.loss_scale is None else tree.all_finite((grads, aux.buffers))
    if method.gradient_hook is not None:
        grads = method.gradient_hook(grads, state, batch, metrics)
    preconditioner = state.preconditioner
    if method.preconditioner is not None:
        grads, preconditioner = method.preconditioner.apply(grads, preconditioner, aux.captures)
    updates, optimizer = method.optimizer.update(grads, state.optimizer, state.params)
    params = tree.add(state.params, updates)
    buffers = {**state.buffers, **aux.buffers}
    del grads, updates

    ema = None
    if method.ema is not None and state.ema is not None:  # With `ema_on_cpu` it is None here.
        average = without_frozen(state.ema, context.frozen)
        weights = without_frozen((params, buffers), context.frozen)
        ema = with_frozen(method.ema.update(average, weights), buffers)

    new = state._replace(
        params=params,
        buffers=buffers,
        optimizer=optimizer,
        perturbation=perturbation,
        preconditioner=preconditioner,
        ema=ema,
    )
    if finite is not None and state.loss_scale is not None:
        # Every process sees the same averaged gradient, so all skip together.
        loss_scale = next_scale(state.loss_scale, finite)
        new = tree.where(finite, new, state)._replace(loss_scale=loss_scale)
        metrics = {**metrics, "loss_scale": loss_scale.value.clone()}
    new = new._replace(step=state.step + 1)
    return Updated(overwrite(state, new) if context.in_place else new, metrics, finite)


def remember(
    context: Context, updated: Updated, batches: list[Batch], memories: list[Memory]
) -> State:
    """The next state, with what the objective keeps of this step."""
    state, old = updated.state, updated.state.objective
    if not old.memory and old.shared is None:
        return state
    new = write_back(
        context.method(**state.settings).objective,
        old,
        batches,
        memories,
        finite=updated.finite,
        world=context.world,
        donate=context.donate,
    )
    return state._replace(objective=overwrite(old, new) if context.in_place else new)
