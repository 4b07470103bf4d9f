"""The gradient of a step's loss: of one part of a batch, of all parts, and of all processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random, tree
from ...errors import InputError
from ...models import Model
from ...optim import Captures, capture
from ...torch_internals.tracing import replaceable
from ...tree import Scalar, Tree
from ...tree.types import Batch, Key, Tap, Weights
from .._state import State
from ..objectives.memory import checked_rows
from ..objectives.protocols import Memory, Metrics
from .context import KEY_STRIDE, Context
from .forward import Features, Outputs, StepForward, teacher_forward
from .parts import interleave, split_batch


@replaceable
class Aux(NamedTuple):
    """What computing a gradient gives besides the gradient.

    Attributes:
        buffers: Those that the model wrote, such as running statistics.
        metrics: Means over the examples.
        captures: What the preconditioner needs, if that was recorded.
        memory: The objective's entries for these examples.
    """

    buffers: Weights
    metrics: Metrics
    captures: Captures | None
    memory: Memory


PartGradient = Callable[..., tuple[Weights, Aux]]
"""`part_gradient` with its context, which may have been compiled."""


def part_gradient(
    context: Context,
    params: Weights,
    buffers: Weights,
    teacher_weights: tuple[Weights, Weights] | None,
    batch: Batch,
    key: Key,
    settings: dict[str, Tensor],
    scale: Scalar,
    record: bool,
) -> tuple[Weights, Aux]:
    """The gradient of `scale` times the mean loss of one part. `record` asks for captures."""
    objective = context.method(**settings).objective
    if objective.input_gradient and batch.x_adv is None:
        raise InputError("The input's gradient is that of x_adv, which prepare did not set.")
    assert batch.index is not None
    keys = random.fold(key, batch.index)
    count = batch.x.shape[0]

    def scaled_loss(variables: Tree, tap: Tap | None = None) -> tuple[Tensor, Tree]:
        weights, x_adv = variables
        new_buffers, pass_keys = buffers, keys

        def run(x: Tensor, train: bool, features: Features) -> Outputs:
            nonlocal new_buffers, pass_keys
            pass_keys = pass_keys + KEY_STRIDE
            pass_tap = tap if torch.is_grad_enabled() else None
            reads_layers = pass_tap is not None or features is not False
            form = context.form.unfused() if reads_layers else context.form
            dtype = context.dtype
            outputs, new_buffers = form(
                context.model, weights, new_buffers, x, pass_keys, train, dtype, features, pass_tap
            )
            return outputs

        def with_statistics(x: Tensor) -> tuple[Tensor, Weights]:
            nonlocal new_buffers, pass_keys
            if tap is not None:
                raise InputError(
                    "K-FAC and EKFAC see only the model's own passes, and this objective uses the "
                    "weights in other ways too. Train it with no preconditioner."
                )
            pass_keys = pass_keys + KEY_STRIDE
            logits, statistics, new_buffers = context.model.with_statistics(
                weights, new_buffers, x, pass_keys, context.dtype
            )
            return logits, statistics

        model = Model(weights, buffers, context.model.apply)
        teacher = teacher_forward(context.findings.teacher, teacher_weights, context.dtype)
        forward = StepForward(
            run, model, train=True, teacher=teacher, with_statistics=with_statistics
        )
        given = batch if x_adv is None else batch._replace(x_adv=x_adv)
        losses, metrics, *rest = objective.loss(forward, given, keys)
        entries = checked_rows(rest[0], count) if rest else {}
        means = _mean_metrics(losses, metrics, batch)
        written = {name: t for name, t in new_buffers.items() if t is not buffers[name]}
        return means["loss"] * scale, (written, means, entries)

    variables = params, batch.x_adv if objective.input_gradient else None
    if record:
        _, results, grads, captures = capture(scaled_loss, variables, loss_scale=scale)
    else:
        _, results, grads = tree.value_and_grad(scaled_loss, variables)
        captures = None
    written, means, entries = results
    weight_grads, input_grad = grads
    memory = {**batch.memory, **entries}
    if objective.input_gradient:
        memory["input_gradient"] = input_grad * (count / scale)
    return weight_grads, Aux(written, means, captures, memory)


def _mean_metrics(losses: Tensor, metrics: Metrics, batch: Batch) -> Metrics:
    """The means of the objective's metrics, with "loss" and, after an attack, "unmoved"."""
    if batch.x_adv is not None and batch.x_adv.shape == batch.x.shape:
        metrics = {**metrics, "unmoved": (batch.x_adv == batch.x).flatten(1).all(1)}
    metrics = {**metrics, "loss": losses}
    return {name: values.to(losses.dtype).mean() for name, values in metrics.items()}


def local_gradient(
    context: Context,
    gradient: PartGradient,
    state: State,
    params: Weights,
    batch: Batch,
    key: Key,
    record: bool,
) -> tuple[Weights, Aux]:
    """This process's gradient at `params`, summed over the parts and without the loss scale."""
    scale: Scalar = 1 / context.parts
    if state.loss_scale is not None:
        scale = state.loss_scale.value * scale
    total: Tree = None
    buffers, teacher, auxes = state.buffers, state.objective.teacher, []
    for part, _ in split_batch(batch, None, context.parts):
        grads, aux = gradient(params, buffers, teacher, part, key, state.settings, scale, record)
        total = grads if total is None else tree.add(total, grads)
        del grads  # Free it before the next part's is made.
        buffers = {**buffers, **aux.buffers}
        auxes.append(aux)
    if state.loss_scale is not None:
        total = tree.scale(total, 1 / state.loss_scale.value)
    return total, _join(auxes)


def _join(auxes: list[Aux]) -> Aux:
    """One `Aux` from those of the parts. Each part went on from the buffers of the one before."""
    if len(auxes) == 1:
        return auxes[0]
    return Aux(
        buffers=auxes[-1].buffers,
        metrics=tree.map(lambda *each: torch.stack(each).mean(), *[aux.metrics for aux in auxes]),
        captures=tree.map(lambda *each: torch.cat(each), *[aux.captures for aux in auxes]),
        memory=interleave([aux.memory for aux in auxes]),
    )


def mean_over_processes(
    context: Context, grads: Weights, aux: Aux, old_buffers: Weights
) -> tuple[Weights, Aux]:
    """Average the gradient, the metrics and the running statistics, so that all keep one state."""
    world = context.world
    if world.size == 1:
        return grads, aux
    weight = 1
    if context.batch_norm == "broadcast":
        weight = world.size if world.rank == 0 else 0
    # The changes of the buffers are averaged, and not their values, so that a constant stays exact.
    changes = {
        name: (new - old_buffers[name]) * weight
        for name, new in aux.buffers.items()
        if new.is_floating_point()
    }
    grads, metrics, changes = world.mean((grads, aux.metrics, changes))
    averaged = {name: old_buffers[name] + change for name, change in changes.items()}
    return grads, aux._replace(buffers={**aux.buffers, **averaged}, metrics=metrics)
