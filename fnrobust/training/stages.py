"""The step, as a few pure stages that can be compiled together or one by one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import random, tree
from ..errors import InputError
from ..models import Model
from ..models.stateless.keyed import Tap
from ..optim import Captures, capture
from ..parallel import World
from ..speed.quick import PLAIN, Form
from ..torch_internals.tracing import is_plain_eager, replaceable
from ..tree import Scalar, Tree
from ..tree.memory import overwrite
from ..tree.types import Batch, Batches, Key, Weights
from ._forward import Call, Caller, Outputs, Passes
from ._guards import check_connected, check_gradient, check_images, check_reached
from ._parts import in_parts, interleaved, rejoined
from ._state import Method, State
from .frozen import sharing, without
from .objectives.protocols import Metrics, Objective
from .objectives.remembering import (
    Memory,
    check_rows,
    recalled,
    remembered,
    replays_of,
    with_fields,
)
from .precision import lowered, next_scale, scale_gradient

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
    memory: Memory | None


class Descent(NamedTuple):
    """The next state, less what the objective keeps, and all that is needed to update that."""

    state: State
    metrics: Metrics
    memories: list[Memory | None]
    finite: Tensor | None


@dataclass
class Findings:
    """What is learnt of the models outside the step's pure stages.

    Attributes:
        checking: The step may wait for the device, to check its model and its images.
        lowers: For each mode, whether the weights may be cast before an attack's passes.
    """

    checking: bool = False
    has_gradient: bool = False
    has_weights: bool = False
    lowers: dict[bool, bool] = field(default_factory=dict)
    teacher: Passes | None = None


@dataclass
class Stages:
    """The stages of one model and method. Compiling replaces some with compiled equivalents."""

    passes: Passes
    method: Callable[..., Method]
    dtype: torch.dtype | None
    attack_dtype: torch.dtype | None
    accumulate: int
    channels_last: bool
    batch_norm: str
    world: World
    donate: bool
    findings: Findings
    in_place: bool = False
    form: Form = PLAIN
    frozen: frozenset[str] = frozenset()

    def step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        keys, loaded = self.load(state.key, state.step, state.settings, batches)
        attacked = self.attack(state, loaded)
        return self.remember(attacked, self.descend(state, attacked, keys))

    def refresh(self, state: State, batches: Batches) -> State:
        """Refresh the preconditioner from the batch that the coming step will train on."""
        preconditioner = self.method(**state.settings).preconditioner
        if preconditioner is None:
            return state
        keys, loaded = self.load(state.key, state.step, state.settings, batches)
        batch = self.attack(state, loaded[:1])[0]
        # Not compiled: factorising costs more than compiling would save.
        captures = self._accumulated(Stages.gradient, state, keys, True, state.params, batch)[1]
        fresh = preconditioner.refresh(state.preconditioner, captures.captures or {})
        return state._replace(preconditioner=fresh)

    def load(
        self, key: Key, step: Tensor, settings: Tree, batches: Batches
    ) -> tuple[Keys, list[tuple[Batch, Key]]]:
        """The step's keys, and each batch as augmented floats with its keys for the attack."""
        method, loaded = self.method(**settings), []
        wanted = 1 if method.perturbation is None else method.perturbation.batches
        listed = [batches] if isinstance(batches, Batch) else list(batches)
        if len(listed) != wanted or not all(isinstance(batch, Batch) for batch in listed):
            raise TypeError(f"This step takes {'a Batch' if wanted == 1 else 'a pair of Batches'}.")
        keys = Keys(*random.split(random.fold(key, step), 4).unbind())
        if (replays := replays_of(method.objective)) > 1:
            keys = Keys(random.fold(random.fold(key, step // replays), 0), *keys[1:])
        for number, given in enumerate(listed):
            x, y, index = given.x, given.y, given.index
            if index is None:
                index = torch.arange(len(x), device=x.device) + self.world.rank * len(x)
            if y.ndim == 2 and y.shape[1] == 1 and not y.is_floating_point():
                y = y[:, 0]
            batch = Batch(x / 255 if x.dtype == torch.uint8 else x, y, index)
            if method.augment is not None:
                batch = method.augment(batch, keys.augment + number * _NEXT_PASS)
            # The second batch of a pair gets streams of its own.
            index = (index if batch.index is None else batch.index) + number * 2**32
            batch = Batch(self._laid_out(batch.x), batch.y, index)
            if isinstance(method.objective, Objective):
                batch = batch.at(given.position if isinstance(given, Batch) else None)
            loaded.append((batch, random.fold(keys.attack, index)))
        return keys, loaded

    def attack(self, state: State, loaded: list[tuple[Batch, Key]]) -> list[Batch]:
        return [self._attacked(state, batch, keys) for batch, keys in loaded]

    def logits(
        self, form: Form, weights: Tree, x: Tensor, key: Key, scale: Any, train: bool, layer: Any
    ) -> Outputs:
        """A pass of the attack. Its input gradient is scaled on the way through float16."""
        x = x if scale is None else scale_gradient(x, 1 / scale)
        found = form(self.passes, weights[0], weights[1], x, key, train, self.attack_dtype, layer)
        return found[0] if scale is None else tree.map(lambda t: scale_gradient(t, scale), found[0])

    def descend(self, state: State, batches: list[Batch], keys: Keys) -> Descent:
        """Perturb, differentiate and update."""
        method = self.method(**state.settings)
        record = method.preconditioner is not None and method.preconditioner.needs_captures
        memories: list[Memory | None] = [None for _ in batches]

        def grad_fn(params: Weights, batch: Batch, local: bool = False) -> tuple[Weights, Pass]:
            grads, found = self._accumulated(None, state, keys, record, params, batch)
            number = int(len(batches) > 1 and batch.index is batches[1].index)
            if memories[number] is None:  # A batch's first pass is the one that is remembered.
                memories[number] = found.memory
            return (grads, found) if local else self._reduced(grads, found, state.buffers)

        if method.perturbation is None:
            new = self.update(state, batches[0], *grad_fn(state.params, batches[0]), None)
        else:
            given = batches[0] if len(batches) == 1 else (batches[0], batches[1])
            grads, perturbation, found = method.perturbation.apply(
                grad_fn, state.params, state.perturbation, given, keys.noise
            )
            new = self.update(state, batches[0], grads, found, perturbation)
        return Descent(new[0], new[1], memories, new[2])

    def gradient(
        self,
        params: Weights,
        buffers: Weights,
        teacher: Tree,
        batch: Batch,
        key: Key,
        settings: Tree,
        scale: Scalar,
        record: bool,
    ) -> tuple[Weights, Pass]:
        """The gradient of `scale` times the mean loss of one part of a batch."""
        objective = self.method(**settings).objective
        stateful, count = isinstance(objective, Objective), batch.x.shape[0]
        keys = random.fold(key, batch.index)  # type: ignore[arg-type]
        wanted = isinstance(objective, Objective) and objective.input_gradient

        def loss_fn(at: Tree, tap: Tap | None = None) -> tuple[Tensor, Tree]:
            current, key = buffers, keys

            def call(x: Tensor, train: bool, layer: str | bool) -> Outputs:
                nonlocal current, key
                key = key + _NEXT_PASS
                tapped = tap if torch.is_grad_enabled() else None
                form = self.form if tapped is None and layer is False else self.form.unfused()
                found, current = form(
                    self.passes, at[0], current, x, key, train, self.dtype, layer, tapped
                )
                return found

            forward = Caller(call, True, self._teacher(teacher, self.dtype, None))
            found = objective.loss(forward, batch._replace(x_adv=at[1]) if wanted else batch, keys)
            losses, metrics = (found[0], found[1]) if stateful else found
            if batch.x_adv is not None and batch.x_adv.shape == batch.x.shape:
                metrics = {**metrics, "unmoved": (batch.x_adv == batch.x).flatten(1).all(1)}
            means = {k: v.to(losses.dtype).mean() for k, v in {**metrics, "loss": losses}.items()}
            written = {name: t for name, t in current.items() if t is not buffers[name]}
            notes = check_rows(found[2], count) if len(found) > 2 else {}
            return means["loss"] * scale, (written, means, notes)

        if wanted and batch.x_adv is None:
            raise InputError("The input's gradient is that of x_adv, which prepare did not set.")
        at, captures = (params, batch.x_adv if wanted else None), None
        if record:
            _, aux, grads, captures = capture(loss_fn, at, loss_scale=scale)
        else:
            _, aux, grads = tree.value_and_grad(loss_fn, at)
        memory = {**batch.memory, **aux[2]} if stateful else None
        if wanted and memory is not None:
            memory["input_gradient"] = grads[1] * (count / scale)
        return grads[0], Pass(aux[0], aux[1], captures, memory)

    def update(
        self, state: State, batch: Batch, grads: Weights, found: Pass, perturbation: Tree
    ) -> tuple[State, Metrics, Tensor | None]:
        """From the gradient to the next state, and with float16 whether the step was taken."""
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
        ema = None
        if method.ema is not None and state.ema is not None:  # Else the host keeps it.
            moving = without(state.ema, self.frozen), without((params, buffers), self.frozen)
            ema = sharing(method.ema.update(*moving), buffers)
        new = type(state)(params, buffers, optimizer, perturbation, curvature, ema, *state[6:])
        if finite is not None and state.loss_scale is not None:
            # Every process sees the same averaged gradient, so all skip together.
            new = tree.where(finite, new, state)
            new = new._replace(loss_scale=next_scale(state.loss_scale, finite))
            metrics = {**metrics, "loss_scale": new.loss_scale.value.clone()}
        new = new._replace(step=state.step + 1)
        return (overwrite(state, new) if self.in_place else new), metrics, finite

    def remember(self, batches: list[Batch], descent: Descent) -> tuple[State, Metrics]:
        """Write what the objective keeps."""
        state: Any = descent.state
        if isinstance(state, State):
            objective: Any = self.method(**state.settings).objective
            memories: Any = descent.memories
            kept = remembered(
                objective,
                state.objective,
                batches,
                memories,
                descent.finite,
                self.world,
                self.donate,
            )
            kept = overwrite(state.objective, kept) if self.in_place else kept
            state = state._replace(objective=kept)  # type: ignore[misc]
        return state, descent.metrics

    def _attacked(self, state: State, batch: Batch, keys: Key) -> Batch:
        objective, findings = self.method(**state.settings).objective, self.findings
        scale = None if state.loss_scale is None else state.loss_scale.value / len(batch.x)
        form, teacher, parts = self.form.fixed(), None, []
        weights: dict[bool, Tree] = {}
        if isinstance(state, State):
            batch = with_fields(recalled(state.objective, batch), shared=state.objective.shared)
            teacher = self._teacher(state.objective.teacher, self.attack_dtype, scale)
        elif isinstance(objective, Objective):
            raise InputError("This state was not made by the `init` of a Objective.")

        def examine(x: Tensor) -> None:
            if findings.checking and not findings.has_gradient:
                check_gradient(Model(state.params, state.buffers, self.passes.apply), x)
                findings.has_gradient = True

        if findings.checking and not findings.has_weights:
            model = Model(state.params, state.buffers, self.passes.apply)
            check_reached(model, batch.x, quiet=self.world.rank > 0)
            findings.has_weights = True
        if isinstance(objective, Objective) and objective.input_gradient:
            examine(batch.x)
        for part, part_keys in in_parts(batch, keys, self.accumulate):
            passes = [part_keys]

            def call(x: Tensor, train: bool, layer: Any, passes: list[Key] = passes) -> Outputs:
                passes[0], x = passes[0] + _NEXT_PASS, self._laid_out(x)
                if x.requires_grad:
                    examine(x)
                if train not in weights:
                    weights[train] = self._for_attack(state, x, passes[0], train), state.buffers
                quick = form if layer is False else form.unfused()
                found = self.logits(quick, weights[train], x, passes[0], scale, train, layer)
                check_connected(x, found[0])
                return found

            parts.append(objective.prepare(Caller(call, False, teacher), part, part_keys))
        prepared = rejoined(parts, batch)
        if prepared.x_adv is not None:
            prepared = prepared._replace(x_adv=self._laid_out(prepared.x_adv.detach()))
        check_images(prepared, findings.checking)
        return prepared

    def _for_attack(self, state: State, x: Tensor, key: Key, train: bool) -> Weights:
        """The weights, cast beforehand unless the model keeps some of its layers in float32."""
        dtype, lowers = self.attack_dtype, self.findings.lowers
        if dtype is not None and is_plain_eager() and train not in lowers:

            def logits(params: Weights) -> Tensor:
                with torch.no_grad(), random.forked(random.key(0, "cpu"), x.device):
                    return self.passes(params, state.buffers, x, key, train, dtype)[0][0]

            expected = logits(state.params)
            try:
                lowers[train] = torch.equal(logits(lowered(state.params, dtype)), expected)
            except RuntimeError:
                lowers[train] = False
        return lowered(state.params, dtype) if dtype and lowers.get(train) else state.params

    def _teacher(self, weights: Tree, dtype: torch.dtype | None, scale: Any) -> Call | None:
        if weights is None:
            return None
        passes = self.findings.teacher
        assert passes is not None

        def call(x: Tensor, train: bool, layer: str | bool) -> Outputs:
            x = x if scale is None else scale_gradient(x, 1 / scale)
            found = passes(weights[0], weights[1], x, None, False, dtype, layer)[0]
            return found if scale is None else tree.map(lambda t: scale_gradient(t, scale), found)

        return call

    def _accumulated(
        self, stage: Any, state: State, keys: Keys, record: bool, params: Weights, batch: Batch
    ) -> tuple[Weights, Pass]:
        """This process's unscaled gradient, a part of the batch at a time."""
        gradient = self.gradient if stage is None else partial(stage, self)
        scale: Scalar = 1 / self.accumulate
        if state.loss_scale is not None:
            scale = state.loss_scale.value * scale
        teacher = state.objective.teacher if isinstance(state, State) else None
        grads, passes, buffers = None, [], state.buffers
        for part, _ in in_parts(batch, None, self.accumulate):
            more, found = gradient(
                params, buffers, teacher, part, keys.model, state.settings, scale, record
            )
            grads = more if grads is None else tree.add(grads, more)
            buffers = {**buffers, **found.buffers}
            passes.append(found)
            del more
        if len(passes) > 1:
            found = Pass(
                found.buffers,
                tree.map(lambda *each: torch.stack(each).mean(), *[p.metrics for p in passes]),
                tree.map(lambda *each: torch.cat(each), *[p.captures for p in passes]),
                interleaved([p.memory for p in passes]),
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
        return grads, found._replace(buffers=buffers, metrics=metrics)

    def _laid_out(self, x: Tensor) -> Tensor:
        # `contiguous` takes no memory format under vmap.
        last = self.channels_last and x.ndim == 4
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if last else x
