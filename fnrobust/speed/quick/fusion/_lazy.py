"""Lazy tensors: activations that the model's code holds, but has not yet looked at.

Each is a real tensor with its true place in autograd's graph. It may differ from torch's in two
ways: its values may not have been computed yet, and it may be channels-last where torch's would be
contiguous. `materialize` mends both in place, so the model's code can never tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....torch_internals.intercept import ValuesOnly, replace_memory
from ..kernels.layout import strictly_contiguous
from ..layers import Layer
from ..layers.steps import StepId
from ..layers.weight_cache import WeightCache

_SCALARS = {type(None), bool, int, float, str}


@dataclass(eq=False, slots=True)
class StepRecord:
    """What became of one step's output. It holds no layer, so that autograd can keep it.

    Attributes:
        previous: The record of the step that this one joined.
        computed: Its own values were needed, and not only those of a later step.
        joins: How many steps joined it.
        saved: What torch would have saved for the gradient of this activation. It is set once the
            model's code could change that, or could change what it would be computed from.
    """

    id: StepId
    previous: StepRecord | None = None
    computed: bool = False
    joins: int = 0
    saved: Tensor | None = None

    @property
    def is_reused(self) -> bool:
        """Whether the step was computed more than once, by itself or within later steps."""
        return self.joins > 1 or (self.computed and self.joins > 0)

    @property
    def was_exposed(self) -> bool:
        """Whether the model's code might have a hook on an earlier step, or have changed a step."""
        if self.saved is not None:
            return True
        return self.previous is not None and (self.previous.computed or self.previous.was_exposed)


class Pending(NamedTuple):
    """A layer that is still to be computed, and the state of autograd when it was called."""

    layer: Layer
    cache: WeightCache
    grad_enabled: bool
    requires_grad: bool


@dataclass(eq=False, slots=True)
class LazyState:
    """How a lazy tensor differs from the one that torch would have made.

    Attributes:
        should_be_contiguous: Torch's would be contiguous, whatever the layout of this one.
        record: None unless a layer made it.
        pending: None once it has its values.
        was_read: A call has taken it as it is, and may give back a channels-last gradient.
    """

    should_be_contiguous: bool
    record: StepRecord | None = None
    pending: Pending | None = None
    was_read: bool = False


class LazyTensor(Tensor):
    """Becomes a plain tensor as soon as it is used outside the pass that made it."""

    lazy: LazyState

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in tensors_in((args, kwargs)):
            materialize(tensor)
        return func(*args, **(kwargs or {}))

    def as_subclass(self, cls: Any) -> Any:
        self.stride()  # Torch hides `as_subclass` from every mode. This call materializes it.
        return self.as_subclass(cls)


def make_lazy(tensor: Any, state: LazyState) -> LazyTensor:
    tensor.__class__ = LazyTensor
    tensor.lazy = state
    return tensor


def should_be_contiguous(tensor: Tensor) -> bool:
    """Whether it is a lazy tensor that stands for a contiguous one."""
    return type(tensor) is LazyTensor and tensor.lazy.should_be_contiguous


def pending_of(value: Any) -> Pending | None:
    return value.lazy.pending if type(value) is LazyTensor else None


def compute(tensor: Any) -> None:
    """Give a tensor its values, if it has none yet."""
    pending = pending_of(tensor)
    if pending is None:
        return
    with ValuesOnly():
        tensor.data = pending.layer.compute(pending.cache)
    tensor.lazy.pending = None
    tensor.lazy.record.computed = True


def prepare_to_read(tensor: Tensor) -> None:
    """Make a tensor ready for a call that takes any layout."""
    if type(tensor) is LazyTensor:
        compute(tensor)
        tensor.lazy.was_read = True


def materialize(tensor: Tensor) -> None:
    """Make a tensor the one that torch would have made."""
    if type(tensor) is not LazyTensor:
        return
    compute(tensor)
    state = tensor.lazy
    del tensor.lazy
    tensor.__class__ = Tensor  # type: ignore[assignment]
    with ValuesOnly():
        if state.should_be_contiguous:
            replace_memory(tensor, strictly_contiguous(tensor.data))
            if tensor.requires_grad and state.was_read:
                tensor.register_hook(_contiguous_gradient)
        if state.record is not None and state.record.id.step == "relu":
            state.record.saved = tensor.data


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Also those inside tuples, lists and dictionaries of any class, at any depth."""
    found = []
    for value in values:
        if type(value) in _SCALARS:  # The commonest, and `isinstance` is slow to refuse them.
            continue
        if isinstance(value, (tuple, list)):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def _contiguous_gradient(grad: Tensor | None) -> Tensor | None:
    """The gradient in torch's layout too, for hooks and for functions of the model's own."""
    return None if grad is None or grad.layout != torch.strided else grad.contiguous()
