"""The step, as a few pure stages that can be compiled together or one by one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import random, tree
from .._errors import InputError
from .._memory import overwrite
from .._tracing import replaceable
from .._types import Batch, Key, Scalar, Tree, Weights
from ..models import Model
from ..models._keyed import Tap
from ..models._sync_norm import SyncedNorm
from ..optim import Captures, capture
from ..parallel import World
from ..quick import PLAIN, Form
from ._objectives import Metrics
from ._precision import autocast, lowered, next_scale, scale_gradient, widen
from ._state import Method, State

Batches = Batch | tuple[Batch, Batch]
"""A step takes a pair of batches if its perturbation asks for two."""

_NEXT_PASS = 0x632BE59BD9B4E019
"""Added to the keys between passes. Layers hash their keys, so this needs no hash of its own."""


class Keys(NamedTuple):
    """A step's keys. Only `noise` is used as it is: each example folds its index into the rest."""

    augment: Key
    attack: Key
    model: Key
    noise: Key


@replaceable
class Pass(NamedTuple):
    """What a gradient's pass gives besides the gradient. `buffers` has only those it wrote."""

    buffers: Weights
    metrics: Metrics
    captures: Captures | None


@dataclass
class Stages:
    """The stages of one model and method. Compiling replaces some with compiled equivalents."""

    model: Model
    method: Callable[..., Method]
    dtype: torch.dtype | None
    accumulate: int
    channels_last: bool
    batch_norm: str
    world: World
    attack_dtype: torch.dtype | None
    in_place: bool = False
    form: Form = PLAIN

    def step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        keys, attacked = self.prepare(state, batches)
        return self.descend(state, attacked, keys)

    def refresh(self, state: State, batches: Batches) -> State:
        """Refresh the preconditioner from the batch that the coming step will train on."""
        preconditioner = self.method(**state.settings).preconditioner
        if preconditioner is None:
            return state
        keys, attacked = self.prepare(state, batches)
        batch = attacked if isinstance(attacked, Batch) else attacked[0]
        # Not compiled: factorising costs more than compiling would save.
        captures = self._accumulated(Stages.gradient, state, keys, True, state.params, batch)[1]
        fresh = preconditioner.refresh(state.preconditioner, captures.captures or {})
        return state._replace(preconditioner=fresh)

    def prepare(self, state: State, batches: Batches) -> tuple[Keys, Batches]:
        """Augment and attack."""
        perturbation = self.method(**state.settings).perturbation
        wanted = 1 if perturbation is None else perturbation.batches
        given = [batches] if isinstance(batches, Batch) else list(batches)
        if len(given) != wanted or not all(isinstance(batch, Batch) for batch in given):
            raise TypeError(f"This step takes {'a Batch' if wanted == 1 else 'a pair of Batches'}.")
        keys, loaded = self.load(state.key, state.step, state.settings, given)
        attacked = [self._attack(state, *each) for each in loaded]
        return keys, attacked[0] if wanted == 1 else (attacked[0], attacked[1])

    def load(
        self, key: Key, step: Tensor, settings: Tree, batches: list[Batch]
    ) -> tuple[Keys, list[tuple[Batch, Key]]]:
        """The step's keys, and each batch as augmented floats with its keys for the attack."""
        keys = Keys(*random.split(random.fold(key, step), 4).unbind())
        augment, loaded = self.method(**settings).augment, []
        for number, given in enumerate(batches):
            x, y, index = given.x, given.y, given.index
            if index is None:
                index = torch.arange(len(x), device=x.device) + self.world.rank * len(x)
            batch = Batch(x / 255 if x.dtype == torch.uint8 else x, y, index)
            if augment is not None:
                batch = augment(batch, keys.augment + number * _NEXT_PASS)
            # The second batch of a pair gets streams of its own.
            index = (index if batch.index is None else batch.index) + number * 2**32
            batch = Batch(self._laid_out(batch.x), batch.y, index)
            loaded.append((batch, random.fold(keys.attack, index)))
        return keys, loaded

    def logits(
        self, form: Form, weights: Tree, x: Tensor, key: Key, train: bool, scale: Any
    ) -> Tensor:
        """A pass of the attack. Its input gradient is scaled on the way through float16."""
        x = x if scale is None else scale_gradient(x, 1 / scale)
        logits = form(self._apply, weights[0], weights[1], x, key, train, None, self.attack_dtype)[
            0
        ]
        return logits if scale is None else scale_gradient(logits, scale)

    def descend(self, state: State, batches: Batches, keys: Keys) -> tuple[State, Metrics]:
        """Perturb, differentiate and update."""
        method = self.method(**state.settings)
        record = method.preconditioner is not None and method.preconditioner.needs_captures

        def grad_fn(params: Weights, batch: Batch, local: bool = False) -> tuple[Weights, Pass]:
            grads, found = self._accumulated(None, state, keys, record, params, batch)
            return (grads, found) if local else self._reduced(grads, found, state.buffers)

        batch = batches if isinstance(batches, Batch) else batches[0]
        if method.perturbation is None:
            return self.update(state, batch, *grad_fn(state.params, batch), None)
        grads, perturbation, found = method.perturbation.apply(
            grad_fn, state.params, state.perturbation, batches, keys.noise
        )
        return self.update(state, batch, grads, found, perturbation)

    def gradient(
        self,
        params: Weights,
        buffers: Weights,
        batch: Batch,
        key: Key,
        settings: Tree,
        scale: Scalar,
        record: bool,
    ) -> tuple[Weights, Pass]:
        """The gradient of `scale` times the mean loss of one part of a batch."""
        objective = self.method(**settings).objective
        keys = random.fold(key, batch.index)  # type: ignore[arg-type]

        def loss_fn(params: Weights, tap: Tap | None = None) -> tuple[Tensor, Tree]:
            current, key = buffers, keys

            def forward(x: Tensor, *, train: bool = True) -> Tensor:
                nonlocal current, key
                key = key + _NEXT_PASS
                tapped = tap if torch.is_grad_enabled() else None
                form = self.form if tapped is None else self.form.unfused()
                logits, current = form(
                    self._apply, params, current, x, key, train, tapped, self.dtype
                )
                return logits

            losses, metrics = objective.loss(forward, batch, keys)
            means = {k: v.to(losses.dtype).mean() for k, v in {**metrics, "loss": losses}.items()}
            written = {name: t for name, t in current.items() if t is not buffers[name]}
            return means["loss"] * scale, (written, means)

        if record:
            _, aux, grads, captures = capture(loss_fn, params, loss_scale=scale)
            return grads, Pass(aux[0], aux[1], captures)
        _, aux, grads = tree.value_and_grad(loss_fn, params)
        return grads, Pass(aux[0], aux[1], None)

    def update(
        self, state: State, batch: Batch, grads: Weights, found: Pass, perturbation: Tree
    ) -> tuple[State, Metrics]:
        """From the gradient to the next state."""
        method, metrics = self.method(**state.settings), found.metrics
        finite = None if state.loss_scale is None else tree.all_finite((grads, found.buffers))
        if method.gradient_hook is not None:
            grads = method.gradient_hook(grads, state, batch, metrics)
        curvature = state.preconditioner
        if method.preconditioner is not None:
            grads, curvature = method.preconditioner.apply(grads, curvature, found.captures)
        updates, optimizer = method.optimizer.update(grads, state.optimizer, state.params)
        params, buffers = tree.add(state.params, updates), {**state.buffers, **found.buffers}
        del grads, updates
        ema = None if method.ema is None else method.ema.update(state.ema, (params, buffers))
        new = State(params, buffers, optimizer, perturbation, curvature, ema, *state[6:])
        if finite is not None and state.loss_scale is not None:
            # Every process sees the same averaged gradient, so all skip together.
            new = tree.where(finite, new, state)
            new = new._replace(loss_scale=next_scale(state.loss_scale, finite))
            metrics = {**metrics, "loss_scale": new.loss_scale.value.clone()}
        new = new._replace(step=state.step + 1)
        return (overwrite(state, new) if self.in_place else new), metrics

    def _attack(self, state: State, batch: Batch, keys: Key) -> Batch:
        objective = self.method(**state.settings).objective
        scale = None if state.loss_scale is None else state.loss_scale.value / len(batch.x)
        weights = lowered(state.params, self.attack_dtype), state.buffers
        form, parts = self.form.fixed(), []
        for part, part_keys in self._parts((batch, keys)):
            passes = [part_keys]

            def forward(x: Tensor, *, train: bool = False, passes: list[Key] = passes) -> Tensor:
                passes[0] = passes[0] + _NEXT_PASS
                x = self._laid_out(x)
                return self.logits(form, weights, x, passes[0], train, scale)

            parts.append(objective.prepare(forward, part, part_keys))
        if len(parts) > 1:
            parts = [tree.map(lambda *each: torch.stack(each, 1).flatten(0, 1), *parts)]
        x_adv = parts[0].x_adv
        return parts[0]._replace(x_adv=None if x_adv is None else self._laid_out(x_adv.detach()))

    def _accumulated(
        self, stage: Any, state: State, keys: Keys, record: bool, params: Weights, batch: Batch
    ) -> tuple[Weights, Pass]:
        """This process's unscaled gradient, a part of the batch at a time."""
        gradient = self.gradient if stage is None else partial(stage, self)
        scale: Scalar = 1 / self.accumulate
        if state.loss_scale is not None:
            scale = state.loss_scale.value * scale
        grads, passes, buffers = None, [], state.buffers
        for part in self._parts(batch):
            more, found = gradient(params, buffers, part, keys.model, state.settings, scale, record)
            grads = more if grads is None else tree.add(grads, more)
            buffers = {**buffers, **found.buffers}
            passes.append(found)
            del more
        if len(passes) > 1:
            found = Pass(
                found.buffers,
                tree.map(lambda *each: torch.stack(each).mean(), *[p.metrics for p in passes]),
                tree.map(lambda *each: torch.cat(each), *[p.captures for p in passes]),
            )
        if state.loss_scale is not None:
            grads = tree.scale(grads, 1 / state.loss_scale.value)
        return grads, found  # type: ignore[return-value]

    def _reduced(self, grads: Weights, found: Pass, before: Weights) -> tuple[Weights, Pass]:
        """Average over the processes, running statistics included, so all keep one state."""
        if self.world.size == 1:
            return grads, found
        # Changes travel, not values, so that a constant stays exactly as it is.
        share = self.world.size * (self.world.rank == 0) if self.batch_norm == "broadcast" else 1
        moved = {
            k: (t - before[k]) * share for k, t in found.buffers.items() if t.is_floating_point()
        }
        grads, metrics, moved = self.world.mean((grads, found.metrics, moved))
        buffers = {**found.buffers, **{k: before[k] + change for k, change in moved.items()}}
        return grads, Pass(buffers, metrics, found.captures)

    def _apply(
        self,
        params: Weights,
        buffers: Weights,
        x: Tensor,
        key: Key,
        train: bool,
        tap: Tap | None,
        dtype: torch.dtype | None,
    ) -> tuple[Tensor, Weights]:
        synced = train and self.batch_norm == "sync" and self.world.size > 1
        with autocast(dtype, x), SyncedNorm(self.world) if synced else nullcontext():
            logits, buffers = self.model.apply(params, buffers, x, train=train, key=key, tap=tap)
        return widen(logits), buffers

    def _parts(self, rows: Tree) -> list[Tree]:
        """Every k-th example, so that each part keeps the order of augmentation splits."""
        count, k = len(tree.leaves(rows)[0]), self.accumulate
        if count % k:
            raise InputError(f"A batch of {count} cannot be accumulated in {k} equal parts.")
        if k == 1:
            return [rows]
        return [tree.map(lambda t, i=i: t[i::k].clone(), rows) for i in range(k)]

    def _laid_out(self, x: Tensor) -> Tensor:
        # `contiguous` takes no memory format under vmap.
        last = self.channels_last and x.ndim == 4
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if last else x
