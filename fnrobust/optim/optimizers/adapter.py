"""Any `torch.optim.Optimizer` as a pure gradient transformation.

Each update builds the optimiser anew around copies of the weights, gives it a copy of its state,
and lets it take one step. So nothing outlives an update but the state that is returned, which a
run stores and resumes like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from ... import random, tree
from ...errors import InputError, check_range
from ...speed.memory import is_out_of_memory
from ...torch_internals.derivatives import is_differentiated
from ...torch_internals.tracing import is_plain_eager
from ...tree import Scalar, Tree
from ...tree.types import Weights
from .._transform import Transform
from .momentum import check_settings

_TRIAL_RATES = (0.01, 0.02, 0.005)

_SMALLEST_RATE = 1e-12
"""Some constructors refuse a rate of 0, with which a warm-up begins. Their groups accept it."""

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class AdaptedState(NamedTuple):
    """The state of a torch optimiser, as a tree of tensors.

    Attributes:
        started: False before the first update, in which the optimiser makes its own first state.
            Until then the other fields only hold its place.
        parameters: The entry of `optimizer.state` for each parameter, by its name.
        groups: The numbers in each of `optimizer.param_groups`, where some count their steps.
    """

    started: Tensor
    parameters: dict[str, Tree]
    groups: list[dict[str, Tree]]


class Number(NamedTuple):
    """A Python number in an optimiser's state, held exactly in a 0-d tensor."""

    value: Tensor


def from_torch(
    optimizer: Callable[..., torch.optim.Optimizer],
    lr: Scalar,
    *,
    peak_lr: float | None = None,
    mask: dict[str, bool] | None = None,
    **options: Any,
) -> Transform:
    """An optimiser of `torch.optim`, timm or your own: `from_torch(torch.optim.Adagrad, 0.01)`.

    The result is pure, and its state is saved and resumed exactly. But it is not `traceable`, and
    it copies the weights and the state at each update, so prefer a built-in optimiser if there is
    one. `init` takes a few trial steps. It refuses an optimiser that needs a closure or second
    derivatives, draws random numbers, or keeps state outside its `state` and `param_groups`.

    Args:
        optimizer: The class, or any function `optimizer(param_groups, lr=, **options)`.
        lr: The rate of this step, which is set in each group as torch's schedulers set it.
        peak_lr: The rate to give the constructor, if that is not `lr`. Some optimisers remember
            it, as timm's do for their corrected weight decay, and are refused without it.
        mask: Which parameters get weight decay: see `decay_mask`.
        options: The optimiser's keywords, such as `weight_decay` or `betas`.
    """
    check_settings(lr, options.get("weight_decay", 0.0))
    check_range("peak_lr", peak_lr, at_least=0)
    adapter = _Adapter(optimizer, peak_lr, mask, options)

    def init(params: Weights) -> AdaptedState:
        if not isinstance(params, dict):
            raise InputError(f"from_torch needs a dict of parameters, not {type(params).__name__}.")
        return adapter.checked_first_state(params)

    def update(
        grads: Weights, state: AdaptedState, params: Weights
    ) -> tuple[Weights, AdaptedState]:
        inputs = [t for t in tree.leaves((lr, options, grads, params)) if isinstance(t, Tensor)]
        if not is_plain_eager() or is_differentiated(inputs):
            raise InputError(
                "An optimiser from torch.optim or timm cannot be compiled, vmapped or "
                "differentiated. Use one of fnrobust.optim."
            )
        return adapter.update(grads, state, params, float(lr))

    return Transform(init, update, traceable=False)


@dataclass(frozen=True)
class _Adapter:
    """Builds a torch optimiser with given settings, and moves its state in and out."""

    factory: Callable[..., torch.optim.Optimizer]
    peak_lr: float | None
    mask: dict[str, bool] | None
    options: dict[str, Any]

    def update(
        self, grads: Weights, state: AdaptedState, params: Weights, lr: float
    ) -> tuple[Weights, AdaptedState]:
        optimizer, weights = self._build(params, lr)
        if state.started:
            for name, weight in weights.items():
                optimizer.state[weight] = _unpack(state.parameters[name])
            for group, numbers in zip(optimizer.param_groups, state.groups, strict=True):
                group.update(_unpack(numbers))
        _step(optimizer, weights, grads, lr)
        new_state = self._state_of(optimizer, weights)
        if _layout(new_state) != _layout(state):
            raise InputError(
                f"The optimiser {type(optimizer).__name__} changes the entries of its state, or "
                "their shapes or types, after its first step. Such a state cannot be resumed."
            )
        return {name: weights[name] - params[name] for name in params}, new_state

    def checked_first_state(self, params: Weights) -> AdaptedState:
        """The state before the first update, once the adapter has repeated the optimiser's steps.

        The two agree only if all that the optimiser remembers is in the state that we pass on.
        """
        key = random.key(0, tree.leaves(params)[0].device)
        try:
            with random.forked(key, key.device):
                return self._trial(params, key)
        except Exception as error:  # The optimiser is anyone's code.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"The optimiser cannot take a step from this model's gradients: {error}"
            ) from error

    def _trial(self, params: Weights, key: Tensor) -> AdaptedState:
        # No step has this rate, so an optimiser that remembers it will differ from the adapter.
        optimizer, expected = self._build(params, lr=2 * max(_TRIAL_RATES))
        for step, lr in enumerate(_TRIAL_RATES):
            grads = {
                k: random.normal(random.fold(key, step), p.shape).to(p) for k, p in params.items()
            }
            before = tree.map(torch.clone, expected)
            _step(optimizer, expected, grads, lr)
            if step == 0:
                state = first_state = tree.zeros_like(self._state_of(optimizer, expected))
            updates, state = self.update(grads, state, before, lr)
            if not all(torch.equal(updates[k], expected[k] - before[k]) for k in params):
                raise InputError(
                    f"The optimiser {type(optimizer).__name__} does not repeat its steps from its "
                    "state, so a run could not be resumed. It draws random numbers, gives NaN, or "
                    "keeps something outside its `state` and `param_groups`. If that is the "
                    "rate that it was built with, give `peak_lr`."
                )
        return first_state

    def _build(self, params: Weights, lr: float) -> tuple[torch.optim.Optimizer, Weights]:
        """A new optimiser, and the copies of the weights that it changes."""
        weights = {name: params[name].detach().clone() for name in sorted(params)}
        decayed = [w for name, w in weights.items() if self.mask is None or self.mask[name]]
        exempt = [w for name, w in weights.items() if self.mask and not self.mask[name]]
        groups: list[dict[str, Any]]
        groups = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
        groups = [group for group in groups if group["params"]]
        options = {k: v.item() if isinstance(v, Tensor) else v for k, v in self.options.items()}
        first_rate = max(lr if self.peak_lr is None else self.peak_lr, _SMALLEST_RATE)
        return self.factory(groups, lr=first_rate, **options), weights

    def _state_of(self, optimizer: torch.optim.Optimizer, weights: Weights) -> AdaptedState:
        settings = {"lr", "weight_decay", *self.options}
        groups = [
            {k: v for k, v in group.items() if k not in settings and _is_number(v)}
            for group in optimizer.param_groups
        ]
        parameters = {name: dict(optimizer.state[weight]) for name, weight in weights.items()}
        return AdaptedState(torch.tensor(True), _pack(parameters), _pack(groups))


def _step(optimizer: torch.optim.Optimizer, weights: Weights, grads: Weights, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
    for name, weight in weights.items():
        weight.grad = torch.empty_like(weight).copy_(grads[name])  # Optimisers may overwrite it.
    optimizer.step()


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value) in (int, float)


def _pack(values: Any) -> Tree:
    """A tree of tensors from a tree of tensors and Python numbers."""

    def pack(value: Any) -> Tensor | Number:
        if isinstance(value, Tensor):
            return value
        if type(value) not in _NUMBER_TYPES:
            raise InputError(
                f"The optimiser keeps a {type(value).__name__} in its state, but only tensors and "
                "numbers can be saved."
            )
        return Number(torch.tensor(value, dtype=_NUMBER_TYPES[type(value)]))

    return optree.tree_map(pack, values)


def _unpack(packed: Tree) -> Any:
    """The inverse of `_pack`. The tensors are copies, which the optimiser may overwrite."""
    return optree.tree_map(
        lambda leaf: leaf.value.item() if isinstance(leaf, Number) else leaf.clone(),
        packed,
        is_leaf=lambda node: isinstance(node, Number),
    )


def _layout(state: AdaptedState) -> Any:
    flat, structure = optree.tree_flatten(state)  # type: ignore[arg-type, var-annotated]
    return structure, [(leaf.shape, leaf.dtype) for leaf in flat]
