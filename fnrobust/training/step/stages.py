"""Joining the stages into a step. They are kept apart so that each can be compiled or vmapped."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ...tree.types import Batch, Batches
from .._state import State
from ..objectives.protocols import Memory, Metrics
from .attack import attack, attack_pass
from .context import Context
from .gradient import local_gradient, part_gradient
from .load import Loaded, load
from .update import Updated, apply_gradient, descend, remember

Step = Callable[[State, Batches], tuple[State, Metrics]]

Region = Literal["load", "attack_pass", "part_gradient", "apply_gradient", "descend"]
"""The functions that can be compiled on their own. `descend` calls the two before it."""

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Stages:
    """The four stages of a step, each with its context."""

    load: Callable[..., Loaded]
    attack: Callable[..., list[Batch]]
    descend: Callable[..., tuple[Updated, list[Memory]]]
    remember: Callable[..., State]

    def step(self, state: State, batches: Batches) -> tuple[State, Metrics]:
        loaded = self.load(state.key, state.step, state.settings, batches)
        attacked = self.attack(state, loaded)
        updated, memories = self.descend(state, attacked, loaded.model_key, loaded.noise_key)
        return self.remember(updated, attacked, memories), updated.metrics


def make_stages(context: Context, wrappers: Mapping[Region, Wrapper] | None = None) -> Stages:
    """The stages for a context. `wrappers` says what to do to each region, such as compile it."""

    def region(name: Region, function: Callable[..., Any], *inner: Any) -> Callable[..., Any]:
        bound = partial(function, context, *inner)
        return wrappers[name](bound) if wrappers and name in wrappers else bound

    gradient = region("part_gradient", part_gradient)
    update = region("apply_gradient", apply_gradient)
    return Stages(
        load=region("load", load),
        attack=partial(attack, context, region("attack_pass", attack_pass)),
        descend=region("descend", descend, gradient, update),
        remember=partial(remember, context),
    )


def refresh(context: Context, state: State, batches: Batches) -> State:
    """Refresh the preconditioner from the batch that the coming step will train on.

    Nothing here is compiled, since factorising costs more than compiling would save.
    """
    preconditioner = context.method(**state.settings).preconditioner
    if preconditioner is None:
        return state
    loaded = load(context, state.key, state.step, state.settings, batches)
    first = Loaded(loaded.batches[:1], loaded.attack_keys[:1], loaded.model_key, loaded.noise_key)
    (batch,) = attack(context, partial(attack_pass, context), state, first)
    gradient = partial(part_gradient, context)
    _, aux = local_gradient(
        context, gradient, state, state.params, batch, loaded.model_key, record=True
    )
    fresh = preconditioner.refresh(state.preconditioner, aux.captures or {})
    return state._replace(preconditioner=fresh)
