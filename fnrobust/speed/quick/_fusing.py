"""One eager forward pass, in which quicker operations take the place of torch's.

The model's own code runs every time, so its branches, hooks and random draws stay its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...torch_internals.intercept import (
    NativeCalls,
    as_plain_tensors,
    compiler_off,
    is_ordinary_autograd,
    without_overrides,
)
from . import _allowed, _calls
from ._allowed import Function
from ._calls import Layer
from ._layout import is_channels_last
from ._node import Pass, Request, output_of
from ._prepared import Prepared, memory_of
from ._recomputed import Recomputed
from ._unseen import (
    Difference,
    History,
    Place,
    Unseen,
    compute,
    is_mislaid,
    read,
    reveal,
    tensors_in,
    unseen,
)

T = TypeVar("T")


class Fusing(TorchFunctionMode):
    """Keeps activations channels-last, and defers layers so that the next calls can join them.

    A convolution takes in a batch norm whose statistics are fixed, a residual and a ReLU. Any other
    batch norm takes in a ReLU, or a SiLU and 2×2 average pooling. A SiLU that follows no such
    batch norm gets one that does nothing.

    Only the calls in `_allowed` meet such activations. Before any other, all that is deferred is
    computed and the call's arguments are revealed, so it does just what it would without this mode.

    Args:
        prepared: Keeps what is made from fixed weights between passes. None if they are not fixed.
        shared: The places not to defer, because their output would be computed twice. A set, and
            not a frozen one, learns them from this pass. With None, nothing is deferred.
    """

    def __init__(
        self,
        kernels: bool,
        prepared: Prepared | None,
        shared: frozenset[Place] | set[Place] | None,
    ) -> None:
        super().__init__()
        self.kernels, self.shared = kernels, shared
        self.within = Pass(prepared or Prepared(), fixed=prepared is not None)
        self.convolutions = 0
        self.histories: list[History] = []
        self.made: list[weakref.ref[Tensor]] = []
        self.deferred: list[weakref.ref[Tensor]] = []
        self.recomputed = Recomputed()
        self.native: NativeCalls | None = None

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            with compiler_off(), NativeCalls(self._reveal_all) as self.native, self:
                result = function(*arguments)
        finally:
            self.native, self.within.running = None, False
        self._compute_deferred()
        for tensor in tensors_in([result]):
            reveal(tensor)
        if isinstance(self.shared, set):
            self.shared.update(h.place for h in self.histories if h.computed + h.joins > 1)
        return result

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, native = kwargs or {}, self.native
        if _allowed.reads_metadata(func, args):
            with as_plain_tensors():
                return func(*args, **kwargs)
        if native is None or not native.pause():
            self._reveal_all((args, kwargs))
            return func(*args, **kwargs)
        try:
            return self._call(func, args, kwargs)
        finally:
            native.resume()

    def _call(self, func: Function, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        with without_overrides():
            understood = all(_is_plain(each) for each in tensors) and is_ordinary_autograd()
            if understood and (output := self._as_layer(func, args, kwargs, tensors)) is not None:
                return output
            allowed = understood and _allowed.takes_any_layout(func, args, kwargs, tensors)
            if allowed:
                self._make_ready(tensors, _allowed.written(func, args, kwargs))
            elif understood:
                self._compute_deferred()
                self._distrust(tensors)
                for tensor in tensors:
                    reveal(tensor)
            else:
                self._reveal_all(tensors)
        if not allowed:
            return func(*args, **kwargs)
        with as_plain_tensors():
            output = func(*args, **kwargs)
            if not any(is_mislaid(t) for t in tensors) or any(output is t for t in tensors):
                return output
            if output.ndim != 4:
                return output.contiguous()
            return self._unseen(output, Difference(mislaid=True))

    def _as_layer(
        self, func: Function, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Tensor | None:
        """The call's output, if it can join a layer or begin one."""
        if func is F.conv2d:
            self._make_ready(tensors, [])
            return self._convolution(*args, **kwargs)
        if func not in _allowed.JOINING or not args or not isinstance(args[0], Tensor):
            return None
        if (output := self._joined(func, args, kwargs, tensors)) is not None:
            return output
        if not self.kernels or func not in (F.batch_norm, F.silu):
            return None
        self._make_ready(tensors, _allowed.written(func, args, kwargs))
        x = args[0]
        if not x.is_contiguous(memory_format=torch.channels_last) or _autocasts(x):
            return None
        layer = (_calls.silu if func is F.silu else _calls.normalization)(*args, **kwargs)
        if layer is None:
            return None
        history = History((self.convolutions, "normalization"), None)
        return self._output(layer, history, is_mislaid(x) or x.is_contiguous())

    def _convolution(
        self, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not all(isinstance(t, Tensor) and t.ndim == 4 for t in (input, weight)):
            return None
        reveal(weight)
        last = is_channels_last(weight) or (is_channels_last(input) and not is_mislaid(input))
        if _autocasts(input):
            input, weight, bias = (self._cast(each) for each in (input, weight, bias))
        layer = _calls.convolution(self.kernels, input, weight, bias, *args, **kwargs)
        if layer is None:
            return None
        self.convolutions += 1
        return self._output(layer, History((self.convolutions, "convolution"), None), not last)

    def _cast(self, tensor: Tensor | None) -> Tensor | None:
        """What autocast would give to a convolution."""
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        cast = tensor.to(torch.get_autocast_dtype(tensor.device.type))
        if cast is not tensor and is_mislaid(tensor):
            return self._unseen(cast, Difference(mislaid=True))
        return cast

    def _joined(
        self, func: Function, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Tensor | None:
        """The call's output, if a deferred layer among its arguments can take it in."""
        step, in_place = _allowed.JOINING[func], _allowed.is_in_place(func, kwargs)
        previous, *rest = args
        if step == "sum" and len(rest) == 1 and not in_place and not _can_be_joined(previous):
            previous, rest = rest[0], [previous]
        others = [each for each in tensors if each is not previous]
        if not _can_be_joined(previous) or len(others) + 1 < len(tensors):
            return None
        before = previous.difference
        layer: Layer | None = None
        if step == "norm" and self.within.fixed:
            layer = _calls.with_norm(before.layer, *rest, **kwargs)
        elif step == "pool":
            layer = _calls.with_pooling(before.layer, *rest, **kwargs)
        elif step in ("relu", "silu") and not rest and kwargs.keys() <= {"inplace"}:
            layer = _calls.with_activation(before.layer, step)
        elif step == "sum" and len(rest) == 1 and not kwargs and _laid_alike(previous, rest[0]):
            layer = _calls.with_residual(before.layer, rest[0])
        if layer is None:
            return None
        for tensor in others:
            read(tensor)
        before.read = True
        before.history.joins += 1
        history = History((self.convolutions, step), before.history)
        return self._output(layer, history, before.mislaid, previous, in_place)

    def _output(
        self,
        layer: Layer,
        history: History,
        mislaid: bool,
        previous: Tensor | None = None,
        in_place: bool = False,
    ) -> Tensor:
        now = layer.is_complete or self.shared is None or history.place in self.shared
        request = Request(layer, history, self.within, mislaid, in_place, now)
        output = output_of(request, previous)
        self.histories.append(history)
        if output.requires_grad:
            self.recomputed.add(layer, history)
        if now:
            return self._unseen(output, Difference(mislaid, history))
        self.deferred.append(weakref.ref(output))
        graph = torch.is_grad_enabled(), output.requires_grad
        return self._unseen(
            output, Difference(mislaid, history, layer, self.within.prepared, graph)
        )

    def _unseen(self, tensor: Tensor, difference: Difference) -> Tensor:
        self.made.append(weakref.ref(tensor))
        return unseen(tensor, difference)

    def _make_ready(self, tensors: list[Tensor], written: list[Tensor]) -> None:
        """Compute what a call reads, and the deferred layers whose inputs it writes to."""
        for tensor in tensors:
            read(tensor)
        if not written:
            return
        self._distrust(written)
        changed = {memory_of(each) for each in written}
        waiting = [each for each in _alive(self.deferred) if _layer_of(each) is not None]
        self.deferred = [weakref.ref(each) for each in waiting]
        for tensor in waiting:
            if any(memory_of(each) in changed for each in tensors_in([_layer_of(tensor)])):
                compute(tensor)

    def _compute_deferred(self) -> None:
        deferred, self.deferred = _alive(self.deferred), []
        for tensor in deferred:
            compute(tensor)

    def _reveal_all(self, arguments: Any) -> None:
        """Before a call that may reach tensors which are not among its arguments."""
        made, self.made = _alive(self.made), []
        self._compute_deferred()
        for tensor in made:
            reveal(tensor)
        with without_overrides():
            self._distrust(tensors_in(arguments))

    def _distrust(self, tensors: list[Tensor]) -> None:
        """Before a call that may write to these tensors, or hand out their memory."""
        self.within.prepared.distrust(tensors)
        self.recomputed.keep_what_reads(tensors)


def _alive(references: list[weakref.ref[Tensor]]) -> list[Tensor]:
    tensors = [reference() for reference in references]
    return [each for each in tensors if each is not None]


def _is_plain(tensor: Tensor) -> bool:
    known = type(tensor) in _allowed.PLAIN_TYPES
    return known and tensor.layout is torch.strided and not tensor.is_nested


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def _layer_of(value: Any) -> Layer | None:
    return value.difference.layer if isinstance(value, Unseen) else None


def _can_be_joined(value: Any) -> bool:
    """Whether it is deferred, and the way back from a next step would lead to its layer."""
    if _layer_of(value) is None:
        return False
    if value.difference.graph != (torch.is_grad_enabled(), value.requires_grad):
        return False
    # An `autograd.Function` that has returned the tensor has put its own way back in that place.
    node = value.grad_fn
    return node is None or getattr(node, "history", None) is value.difference.history


def _laid_alike(deferred: Tensor, other: Any) -> bool:
    """Whether torch would have this layer's output and the other tensor in one layout."""
    if not isinstance(other, Tensor) or is_mislaid(deferred) != is_mislaid(other):
        return False
    return isinstance(other, Unseen) or (other.ndim == 4 and is_channels_last(other))
