"""How much an attack raises the objective's loss, which tells whether a quicker one is as good."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import random
from ...models import Model
from ...tree.types import Batch, Batches, Key
from .._state import State
from .attack import attack, attack_pass
from .context import KEY_STRIDE, Context
from .forward import Features, Outputs, StepForward, teacher_forward
from .load import load
from .parts import split_batch


def attack_gains(context: Context, state: State, batches: Batches) -> Tensor:
    """The rise in the mean loss under the context's attack, and under one that is not lowered.

    Both make the same random draws. Both are zero if the attack makes no pass through the model.
    """
    loaded = load(context, state.key, state.step, state.settings, batches)
    exact = replace(context, attack_dtype=context.dtype, attack_in_int8=False)
    made_a_pass = False

    def run_pass(each: Context, *arguments: Any) -> Outputs:
        nonlocal made_a_pass
        made_a_pass = True
        return attack_pass(each, *arguments)

    def attacked_by(each: Context) -> Batch:
        with random.forked(loaded.noise_key, state.key.device):
            return attack(each, partial(run_pass, each), state, loaded)[0]

    lowered = attacked_by(context)
    if not made_a_pass or lowered.x_adv is None:
        return torch.zeros(2, device=state.key.device)
    reference = attacked_by(exact)
    loss: Callable[[Batch], Tensor] = partial(_mean_loss, context, state, loaded.model_key)
    clean = loss(reference._replace(x_adv=reference.x))
    return torch.stack([loss(lowered), loss(reference)]).float() - clean.float()


def _mean_loss(context: Context, state: State, key: Key, batch: Batch) -> Tensor:
    with random.forked(key, state.key.device):
        parts = split_batch(batch, None, context.parts)
        return torch.stack([_part_loss(context, state, key, part) for part, _ in parts]).mean()


def _part_loss(context: Context, state: State, key: Key, batch: Batch) -> Tensor:
    """As in the update, but with no gradient of the weights."""
    assert batch.index is not None
    keys = pass_keys = random.fold(key, batch.index)
    model = Model(state.params, state.buffers, context.model.apply)

    def run(x: Tensor, train: bool, features: Features) -> Outputs:
        nonlocal pass_keys
        pass_keys = pass_keys + KEY_STRIDE
        arguments = model.params, model.buffers, x, pass_keys, train, context.dtype, features
        return context.form.unfused()(context.model, *arguments)[0]

    teacher = teacher_forward(context.findings.teacher, state.objective.teacher, context.dtype)
    forward = StepForward(run, model, train=True, teacher=teacher)
    losses, *_ = context.method(**state.settings).objective.loss(forward, batch, keys)
    return losses.detach().mean()
