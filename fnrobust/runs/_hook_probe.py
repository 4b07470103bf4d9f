"""What a method's hooks and preconditioner compute, so that a change to them is noticed.

They may need the real model's weights by name and shape, so each is called on keyed random
stand-ins of those.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from .. import optim, random, tree
from ..attacks import cross_entropy
from ..training import Batch, State
from ..tree import Tree
from ..tree.types import Key
from ._plan import Plan

HOOKS = {
    "augment": "the method's augment",
    "gradient_hook": "the gradient hook",
    "preconditioner": "the preconditioner",
}

Sketch = list[list[float]]
"""For each tensor of some outputs, its norm and its product with a fixed random direction."""

_SETTING = 0.03
"""Stands in for every setting, since schedules are compared by themselves."""

_CALLS = ((0, 1e-3), (1001, 1e3))
"""The step's number and the size of the gradient in each call. Clipping shows in the second."""

_EXAMPLES = 8


def hook_sketches(plan: Plan) -> dict[str, Sketch]:
    """A sketch for each part, unless it fails on the stand-ins or does not repeat itself."""
    sketches = {}
    for field, name in HOOKS.items():
        if getattr(plan.parts, field) is None:
            continue
        # A hook may raise KeyboardInterrupt to end a run. Ctrl-C itself comes as a request.
        with suppress(Exception, KeyboardInterrupt), random.forked(_key(plan), plan.world.device):
            method = plan.own_method(**dict.fromkeys(plan.settings(0), _SETTING))
            part, outputs = getattr(method, field), _OUTPUTS[field]
            if field == "preconditioner":
                sketches[name] = _sketch(outputs(part, plan))
                continue
            hook = _copied(part, {})
            first, second = _sketch(outputs(hook, plan)), _sketch(outputs(hook, plan))
            if first == second:
                sketches[name] = first
    return sketches


def _augmented(augment: Callable[..., Batch], plan: Plan) -> Iterator[Tree]:
    for step, _ in _CALLS:
        batch = augment(_batch(plan), random.fold(_key(plan), step))
        yield batch.x, batch.y


def _hooked(hook: Callable[..., Tree], plan: Plan) -> Iterator[Tree]:
    state, batch = _state(plan), _batch(plan)
    batch = batch._replace(x_adv=batch.x * 0.9).at(batch.index)
    metrics = defaultdict(lambda: batch.x.mean(), loss=batch.x.amax())
    for step, size in _CALLS:
        grads = tree.scale(_noise_like(state.params, random.fold(_key(plan), step)), size)
        yield hook(grads, state._replace(step=state.step + step), batch, metrics)


def _preconditioned(preconditioner: optim.Preconditioner, plan: Plan) -> Iterator[Tree]:
    state, batch = _state(plan), _batch(plan)
    curvature = state.preconditioner
    yield torch.tensor(preconditioner.period)
    for x in batch.x.chunk(2):

        def loss(params: Tree, tap: Any, x: Tensor = x) -> tuple[Tensor, None]:
            logits, _ = plan.model.apply(
                params, state.buffers, x, train=True, key=state.key, tap=tap
            )
            return cross_entropy(logits, batch.y[: len(x)]).mean(), None

        _, _, grads, captures = optim.capture(loss, state.params)
        curvature = preconditioner.refresh(curvature, captures)
        grads, curvature = preconditioner.apply(grads, curvature, captures)
        yield tree.norm(grads)  # Single tensors may be all rounding, as a bias before a norm is.


_OUTPUTS: dict[str, Callable[[Any, Plan], Iterator[Tree]]] = {
    "augment": _augmented,
    "gradient_hook": _hooked,
    "preconditioner": _preconditioned,
}


def _key(plan: Plan) -> Key:
    return random.key(0, plan.world.device)


def _state(plan: Plan) -> State:
    """A first state that does not depend on the module's initial weights, or on the schedules."""
    state = plan.initial_state()
    params = tree.scale(_noise_like(state.params, _key(plan)), 0.05)
    settings = tree.map(lambda t: torch.full_like(t, _SETTING), state.settings)
    ema = state.ema and (params, state.ema[1])
    return state._replace(params=params, ema=ema, settings=settings)


def _batch(plan: Plan) -> Batch:
    rows = torch.arange(_EXAMPLES, device=plan.world.device)
    x = random.uniform(_key(plan), (_EXAMPLES, *plan.shape))
    return Batch(x.to(tree.leaves(plan.model.params)[0].dtype), rows % plan.classes, rows)


def _noise_like(tensors: Tree, key: Key) -> Tree:
    flat, build = tree.flatten(tensors)
    keys = random.split(key, len(flat))
    return build([random.normal(k, t.shape).to(t) for k, t in zip(keys, flat, strict=True)])


def _sketch(outputs: Iterator[Tree]) -> Sketch:
    sketch = []
    for output in outputs:
        for leaf in tree.leaves(output):
            values = leaf.detach().flatten().double().nan_to_num(0.0, 1e30, -1e30)
            direction = random.normal(random.key(1, values.device), values.shape).double()
            sketch.append([float(values.norm()), float(values @ direction)])
    return sketch


def _copied(thing: Any, copies: dict[int, Any]) -> Any:
    """A copy of a hook with all that it holds, so that its own counts and logs see no probe."""
    if not isinstance(thing, FunctionType):
        try:
            return copy.deepcopy(thing)
        except Exception:  # Such as an open file.
            return thing
    if id(thing) not in copies:
        cells = tuple(CellType() for _ in thing.__closure__ or ())
        twin = FunctionType(thing.__code__, thing.__globals__, None, thing.__defaults__, cells)
        twin.__kwdefaults__, copies[id(thing)] = thing.__kwdefaults__, twin
        for new, old in zip(cells, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not yet set.
                new.cell_contents = _copied(old.cell_contents, copies)
    return copies[id(thing)]
