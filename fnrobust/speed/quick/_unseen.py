"""Activations that the model's code holds, but has not yet looked at.

Each is a real tensor with its true place in autograd's graph. It may differ from torch's in two
ways: its values may not have been computed yet, and it may be channels-last where torch's would not
be. `reveal` mends both in place, so the model's code can never tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...torch_internals.intercept import move_to, values_only
from ._calls import Layer
from ._layout import usual
from ._prepared import Prepared
from ._steps import Step

_SCALARS = {type(None), bool, int, float, str}

Place = tuple[int, Step]
"""The convolutions so far and a step, which name a call of a pass."""


@dataclass(eq=False, slots=True)
class History:
    """What became of one step's output. It holds no layer, so that autograd can keep it.

    Attributes:
        previous: That of the step which this one joined.
        computed: Its own values were needed, and not only those of a later step.
        joins: The steps that joined it.
        kept: What torch would have saved for the gradient of this activation, once the model's
            code could change that, or could change what it would be computed from.
    """

    place: Place
    previous: History | None
    computed: bool = False
    joins: int = 0
    kept: Tensor | None = None

    @property
    def is_watched(self) -> bool:
        """Whether the model's code might have a hook on an earlier step, or have changed a step."""
        if self.kept is not None:
            return True
        return self.previous is not None and (self.previous.computed or self.previous.is_watched)


@dataclass(eq=False, slots=True)
class Difference:
    """How an `Unseen` differs from the tensor that torch would have made.

    Attributes:
        mislaid: Torch's would be contiguous, whatever this is.
        read: A call has taken it as it is, and may give back a channels-last gradient.
        history: None unless a layer made it.
        layer: What is still to be computed.
        graph: Whether gradients were on as the layer was called, and whether it needed one.
    """

    mislaid: bool
    history: History | None = None
    layer: Layer | None = None
    prepared: Prepared | None = None
    graph: tuple[bool, bool] = (False, False)
    read: bool = False


class Unseen(Tensor):
    """Becomes a plain tensor as soon as it is used outside the pass that made it."""

    difference: Difference

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in tensors_in((args, kwargs)):
            reveal(tensor)
        return func(*args, **(kwargs or {}))

    def as_subclass(self, cls: Any) -> Any:
        self.stride()  # Torch hides `as_subclass` from every mode. This call reveals the tensor.
        return self.as_subclass(cls)


def unseen(tensor: Any, difference: Difference) -> Unseen:
    tensor.__class__ = Unseen
    tensor.difference = difference
    return tensor


def is_mislaid(tensor: Tensor) -> bool:
    return isinstance(tensor, Unseen) and tensor.difference.mislaid


def compute(tensor: Tensor) -> None:
    """Give a tensor its values, if it has none yet."""
    if not isinstance(tensor, Unseen) or tensor.difference.layer is None:
        return
    difference = tensor.difference
    assert difference.layer and difference.prepared and difference.history
    with values_only():
        tensor.data = difference.layer.compute(difference.prepared)
    difference.layer, difference.history.computed = None, True


def read(tensor: Tensor) -> None:
    """Make a tensor ready for a call that takes any layout."""
    if isinstance(tensor, Unseen):
        compute(tensor)
        tensor.difference.read = True


def reveal(tensor: Tensor) -> None:
    """Make a tensor the one that torch would have made."""
    if not isinstance(tensor, Unseen):
        return
    compute(tensor)
    difference = tensor.difference
    del tensor.difference
    tensor.__class__ = Tensor  # type: ignore[assignment]
    with values_only():
        if difference.mislaid:
            move_to(tensor, usual(tensor.data))
            if tensor.requires_grad and difference.read:
                tensor.register_hook(_contiguous)
        if difference.history is not None and difference.history.place[1] == "relu":
            difference.history.kept = tensor.data


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Also those inside tuples, lists and dictionaries, at any depth."""
    found = []
    for value in values:
        if type(value) in _SCALARS:  # The commonest, and `isinstance` is slow to refuse them.
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def _contiguous(grad: Tensor | None) -> Tensor | None:
    """The gradient in torch's layout too, for hooks and for functions of the model's own."""
    return None if grad is None or grad.layout != torch.strided else grad.contiguous()
