"""The second stage of a step: the objective's `prepare`, which attacks the batch.

It runs at the unperturbed weights, and changes no running statistics.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ... import random
from ...models import Model
from ...speed.precision import lowered
from ...speed.quick import Form
from ...torch_internals.tracing import is_plain_eager
from ...tree.types import Batch, Key, Weights
from .._state import State
from ..objectives.memory import recall
from .context import KEY_STRIDE, Context
from .forward import Features, Outputs, StepForward, teacher_forward, with_scaled_gradient
from .guards import check_connected, check_images
from .load import Loaded
from .parts import join_prepared, split_batch


def attack_pass(
    context: Context,
    form: Form,
    weights: tuple[Weights, Weights],
    x: Tensor,
    key: Key,
    scale: Tensor | None,
    train: bool,
    features: Features,
) -> Outputs:
    """One pass of an attack. It stands alone so that it can be compiled once and called often."""
    params, buffers = weights

    def run(z: Tensor) -> Outputs:
        dtype = context.attack_dtype
        return form(context.model, params, buffers, z, key, train, dtype, features)[0]

    return with_scaled_gradient(run, x, scale)


def attack(
    context: Context, run_pass: Callable[..., Outputs], state: State, loaded: Loaded
) -> list[Batch]:
    """Each batch with its `x_adv`. `run_pass` is `attack_pass`, which may have been compiled."""
    pairs = zip(loaded.batches, loaded.attack_keys, strict=True)
    return [_prepare(context, run_pass, state, batch, keys) for batch, keys in pairs]


def _prepare(
    context: Context, run_pass: Callable[..., Outputs], state: State, batch: Batch, keys: Key
) -> Batch:
    objective = context.method(**state.settings).objective
    model = Model(state.params, state.buffers, context.model.apply)
    batch = recall(state.objective, batch)
    context.checks.check_weights(model, batch.x, quiet=context.world.rank > 0)
    if objective.input_gradient:
        context.checks.check_input_gradient(model, batch.x)

    scale = None if state.loss_scale is None else state.loss_scale.value / len(batch.x)
    teacher = teacher_forward(
        context.findings.teacher, state.objective.teacher, context.attack_dtype, scale
    )
    form = context.form.fixed(int8=context.attack_in_int8)
    weights_by_mode: dict[bool, tuple[Weights, Weights]] = {}

    def forward_for(key: Key) -> StepForward:
        def run(x: Tensor, train: bool, features: Features) -> Outputs:
            nonlocal key
            key = key + KEY_STRIDE
            x = context.laid_out(x)
            if x.requires_grad:
                context.checks.check_input_gradient(model, x)
            if train not in weights_by_mode:
                params = _lowered_if_exact(context, model, x, key, train)
                weights_by_mode[train] = params, model.buffers
            pass_form = form if features is False else form.unfused()
            outputs = run_pass(pass_form, weights_by_mode[train], x, key, scale, train, features)
            check_connected(x, outputs[0])
            return outputs

        return StepForward(run, model, train=False, teacher=teacher)

    parts = [
        objective.prepare(forward_for(part_keys), part, part_keys)
        for part, part_keys in split_batch(batch, keys, context.parts)
    ]
    prepared = join_prepared(parts, batch)
    if prepared.x_adv is not None:
        prepared = prepared._replace(x_adv=context.laid_out(prepared.x_adv.detach()))
    check_images(prepared, may_wait=context.checks.active)
    return prepared


def _lowered_if_exact(context: Context, model: Model, x: Tensor, key: Key, train: bool) -> Weights:
    """The weights, cast once for all of an attack's passes, where autocast would cast in each.

    They are left as they are if that changes the logits, as when some layers stay in float32.
    """
    dtype, can_lower = context.attack_dtype, context.findings.can_lower
    if dtype is None:
        return model.params

    def logits_at(params: Weights) -> Tensor:
        with torch.no_grad(), random.forked(random.key(0, "cpu"), x.device):
            (logits, _), _ = context.model(params, model.buffers, x, key, train, dtype)
        return logits

    if train not in can_lower and is_plain_eager():
        expected = logits_at(model.params)
        try:
            can_lower[train] = torch.equal(logits_at(lowered(model.params, dtype)), expected)
        except RuntimeError:
            can_lower[train] = False
    return lowered(model.params, dtype) if can_lower.get(train) else model.params
