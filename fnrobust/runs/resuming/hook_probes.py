"""The probes of a method's `augment`, `gradient_hook` and preconditioner.

These may need the real model's weights by name and shape, so each is called on random tensors
of those shapes. Stored runs hold the outputs, so what is computed here must stay as it is.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ... import optim, random, tree
from ...attacks import cross_entropy
from ...probe import Probe, sketch
from ...training import Batch, State
from ...tree import Tree
from ...tree.types import Key
from .._setup import Setup
from .method_probe import SETTING

HOOKS = {
    "augment": "the method's augment",
    "gradient_hook": "the gradient hook",
    "preconditioner": "the preconditioner",
}
"""What a message calls each field of a `Method`."""

_GRADIENT_SIZES = {0: 1e-3, 1001: 1e3}
"""A hook is called at these steps, with gradients of these sizes. Clipping shows in the second."""

_EXAMPLES = 8


def hook_probes(setup: Setup) -> dict[str, Probe]:
    """A probe for each hook that the method has, by the hook's name in `HOOKS`."""
    fields = [field for field in HOOKS if getattr(setup.method, field) is not None]
    return {HOOKS[field]: _probe_of(field, setup) for field in fields}


def _probe_of(field: str, setup: Setup) -> Probe:
    @cache  # Calls share one copy, so that a hook with a state of its own is seen not to repeat.
    def hook() -> Any:
        method = setup.method_at(**dict.fromkeys(setup.settings(0), SETTING))
        return _copy_with_closure(getattr(method, field), {})

    def run() -> dict[str, list[Tensor]]:
        outputs = _CALLERS[field](hook(), setup)
        try:
            return {HOOKS[field]: [sketch(t) for each in outputs for t in tree.leaves(each)]}
        except KeyboardInterrupt:  # A hook may raise it to end a run. Ctrl-C itself is a request.
            return {}

    return run


def _call_augment(augment: Callable[..., Batch], setup: Setup) -> Iterator[Tree]:
    for step in _GRADIENT_SIZES:
        batch = augment(_random_batch(setup), random.fold(_key(setup), step))
        yield batch.x, batch.y


def _call_gradient_hook(hook: Callable[..., Tree], setup: Setup) -> Iterator[Tree]:
    state, batch = _random_state(setup), _random_batch(setup)
    batch = batch._replace(x_adv=batch.x * 0.9, position=batch.index)
    metrics = defaultdict(lambda: batch.x.mean(), loss=batch.x.amax())
    for step, size in _GRADIENT_SIZES.items():
        grads = tree.scale(_noise_like(state.params, random.fold(_key(setup), step)), size)
        yield hook(grads, state._replace(step=state.step + step), batch, metrics)


def _call_preconditioner(preconditioner: optim.Preconditioner, setup: Setup) -> Iterator[Tree]:
    state, batch = _random_state(setup), _random_batch(setup)
    curvature = state.preconditioner
    yield torch.tensor(preconditioner.period)
    for x in batch.x.chunk(2):

        def loss(params: Tree, tap: Any, x: Tensor = x) -> tuple[Tensor, None]:
            logits, _ = setup.model.apply(
                params, state.buffers, x, train=True, key=state.key, tap=tap
            )
            return cross_entropy(logits, batch.y[: len(x)]).mean(), None

        _, _, grads, captures = optim.capture(loss, state.params)
        curvature = preconditioner.refresh(curvature, captures)
        grads, curvature = preconditioner.apply(grads, curvature, captures)
        yield tree.norm(grads)  # Single tensors may be all rounding, as a bias before a norm is.


_CALLERS: dict[str, Callable[[Any, Setup], Iterator[Tree]]] = {
    "augment": _call_augment,
    "gradient_hook": _call_gradient_hook,
    "preconditioner": _call_preconditioner,
}


def _key(setup: Setup) -> Key:
    return random.key(0, setup.world.device)


def _random_state(setup: Setup) -> State:
    """A first state that does not depend on the module's initial weights, or on the schedules."""
    state = setup.initial_state()
    params = tree.scale(_noise_like(state.params, _key(setup)), 0.05)
    settings = tree.map(lambda t: torch.full_like(t, SETTING), state.settings)
    ema = None if state.ema is None else (params, state.ema[1])
    return state._replace(params=params, ema=ema, settings=settings)


def _random_batch(setup: Setup) -> Batch:
    rows = torch.arange(_EXAMPLES, device=setup.world.device)
    x = random.uniform(_key(setup), (_EXAMPLES, *setup.shape))
    return Batch(x.to(tree.leaves(setup.model.params)[0].dtype), rows % setup.classes, rows)


def _noise_like(tensors: Tree, key: Key) -> Tree:
    flat, rebuild = tree.flatten(tensors)
    keys = random.split(key, len(flat))
    return rebuild([random.normal(k, t.shape).to(t) for k, t in zip(keys, flat, strict=True)])


def _copy_with_closure(thing: Any, copies: dict[int, Any]) -> Any:
    """A deep copy of a hook, so that the probe's calls do not end up in its counters and logs.

    `copy.deepcopy` returns a function itself, with the very lists that it has captured.
    """
    if not isinstance(thing, FunctionType):
        try:
            return copy.deepcopy(thing)
        except Exception:  # Such as an open file.
            return thing
    if id(thing) not in copies:
        closure = thing.__closure__ or ()
        cells = tuple(CellType() for _ in closure)
        function = FunctionType(thing.__code__, thing.__globals__, None, thing.__defaults__, cells)
        function.__kwdefaults__ = thing.__kwdefaults__
        copies[id(thing)] = function  # Before its cells are filled, since it may capture itself.
        for new, old in zip(cells, closure, strict=True):
            with suppress(ValueError):  # The variable is not yet set.
                new.cell_contents = _copy_with_closure(old.cell_contents, copies)
    return copies[id(thing)]
