"""One eager forward pass, in which fused layers take the place of torch's operations.

The model's own code runs every time, so its branches, hooks and random draws stay its own. Each of
its calls of torch is one of four kinds:

1. It reads only a shape or a type, and runs as it is.
2. It begins a layer or joins one (`_steps`). The output is a lazy tensor, which is channels-last,
   and has no values as long as a later call may join the layer.
3. It gives the same values in any layout (`_calls`). Its arguments are computed, and it runs.
4. Any other. All that is pending is computed and its arguments become the tensors that torch would
   have made, so it does just what it would do without this mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ....torch_internals.intercept import (
    NativeCalls,
    as_plain_tensors,
    compiler_off,
    is_ordinary_autograd,
    without_overrides,
)
from ..kernels.layout import is_channels_last
from ..layers.convolution import from_conv2d
from ..layers.steps import StepId
from ..layers.weight_cache import WeightCache, storage_of
from . import _calls, _lazy, _steps
from ._autograd import ForwardPass, StepCall, output_of
from ._calls import Function
from ._lazy import LazyState, Pending, StepRecord, should_be_contiguous, tensors_in
from ._recomputed import RecomputedInputs

T = TypeVar("T")


class Fusing(TorchFunctionMode):
    """Keeps activations channels-last, and defers layers so that the next calls can join them.

    A convolution takes in a batch norm whose statistics are fixed, a residual and a ReLU. Any other
    batch norm takes in a ReLU, or a SiLU and 2×2 average pooling.

    Args:
        kernels: Use the C++ kernels.
        fuses: Without this, no layer is deferred.
        reused: The steps not to defer, because their output would be computed twice.
        cache: Keeps what is made from fixed weights between passes. None if they are not fixed.
    """

    def __init__(
        self, kernels: bool, fuses: bool, reused: frozenset[StepId], cache: WeightCache | None
    ) -> None:
        super().__init__()
        self._kernels, self._fuses, self._reused = kernels, fuses, reused
        self._pass = ForwardPass(cache or WeightCache(), fixed_weights=cache is not None)
        self._convolutions = 0
        self._records: list[StepRecord] = []
        self._lazy_tensors: list[weakref.ref[Tensor]] = []
        self._pending: list[weakref.ref[Tensor]] = []
        self._recomputed = RecomputedInputs()
        self._native: NativeCalls | None = None

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        self._native = NativeCalls(before=self._materialize_all)
        try:
            with compiler_off(), self._native, self:
                result = function(*arguments)
        finally:
            self._native = None  # It refers to this object, and a cycle would keep activations.
            self._pass.running = False
        self._compute_pending()
        for tensor in tensors_in([result]):
            _lazy.materialize(tensor)
        return result

    def reused_steps(self) -> set[StepId]:
        """After the pass, the steps that it did not pay to defer."""
        return {record.id for record in self._records if record.is_reused}

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, native = kwargs or {}, self._native
        if _calls.reads_metadata(func, args):
            with as_plain_tensors():
                return func(*args, **kwargs)
        if native is None or not native.pause():  # The model has entered a mode of its own.
            self._materialize_all((args, kwargs))
            return func(*args, **kwargs)
        try:
            return self._call(func, args, kwargs)
        finally:
            native.resume()

    def _call(self, func: Function, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        any_layout = False
        with without_overrides():
            if not (all(map(_calls.is_plain, tensors)) and is_ordinary_autograd()):
                self._materialize_all(tensors)
            elif (call := self._as_step(func, args, kwargs, tensors)) is not None:
                return self._output_of(call)
            elif _calls.takes_any_layout(func, args, kwargs, tensors):
                self._prepare(tensors, _calls.written_by(func, args, kwargs))
                any_layout = True
            else:
                self._materialize(tensors)
        if any_layout:
            return self._call_in_any_layout(func, args, kwargs, tensors)
        return func(*args, **kwargs)

    def _call_in_any_layout(
        self, func: Function, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Tensor:
        with as_plain_tensors():
            output = func(*args, **kwargs)
            if not any(map(should_be_contiguous, tensors)) or any(output is t for t in tensors):
                return output
            if output.ndim != 4:
                return output.contiguous()
            return self._make_lazy(output, LazyState(should_be_contiguous=True))

    def _as_step(
        self, func: Function, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> StepCall | None:
        if func is F.conv2d:
            self._prepare(tensors, written=[])
            return self._begin_convolution(*args, **kwargs)
        if func not in _calls.JOINING or not args or not isinstance(args[0], Tensor):
            return None
        # Folded into a convolution's weights, a batch norm would give its own no gradient.
        if func is not F.batch_norm or self._pass.fixed_weights:
            call = _steps.join(func, args, kwargs, tensors, self._convolutions)
            if call is not None:
                return call
        if self._kernels and func in (F.batch_norm, F.silu):
            self._prepare(tensors, _calls.written_by(func, args, kwargs))
            return _steps.begin_normalization(func, args, kwargs, self._convolutions)
        return None

    def _begin_convolution(
        self, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
    ) -> StepCall | None:
        if not all(isinstance(t, Tensor) and t.ndim == 4 for t in (input, weight)):
            return None
        _lazy.materialize(weight)
        # Torch's output is channels-last if either of these is.
        contiguous_input = should_be_contiguous(input) or not is_channels_last(input)
        contiguous = contiguous_input and not is_channels_last(weight)
        if _steps.is_autocast(input):
            input, weight, bias = (self._autocast(each) for each in (input, weight, bias))
        layer = from_conv2d(input, weight, bias, *args, **kwargs, kernels=self._kernels)
        if layer is None:
            return None
        self._convolutions += 1
        return StepCall(layer, StepRecord(StepId(self._convolutions, "convolution")), contiguous)

    def _autocast(self, tensor: Tensor | None) -> Tensor | None:
        """What autocast would give to a convolution."""
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        cast = tensor.to(torch.get_autocast_dtype(tensor.device.type))
        if cast is not tensor and should_be_contiguous(tensor):
            return self._make_lazy(cast, LazyState(should_be_contiguous=True))
        return cast

    def _output_of(self, call: StepCall) -> Tensor:
        layer, record = call.layer, call.record
        deferred = self._fuses and not layer.is_complete and record.id not in self._reused
        output = output_of(call, self._pass, deferred=deferred)
        self._records.append(record)
        if output.requires_grad:
            self._recomputed.add(layer, record)
        pending = None
        if deferred:
            pending = Pending(
                layer, self._pass.cache, torch.is_grad_enabled(), output.requires_grad
            )
            self._pending.append(weakref.ref(output))
        return self._make_lazy(output, LazyState(call.should_be_contiguous, record, pending))

    def _make_lazy(self, tensor: Tensor, state: LazyState) -> Tensor:
        self._lazy_tensors.append(weakref.ref(tensor))
        return _lazy.make_lazy(tensor, state)

    def _prepare(self, tensors: list[Tensor], written: list[Tensor]) -> None:
        """Compute what a call reads, and the pending layers whose inputs it writes to."""
        for tensor in tensors:
            _lazy.prepare_to_read(tensor)
        if not written:
            return
        self._expect_writes(written)
        changed = {storage_of(each) for each in written}
        waiting = [each for each in _alive(self._pending) if _lazy.pending_of(each) is not None]
        self._pending = [weakref.ref(each) for each in waiting]
        for tensor in waiting:
            inputs = tensors_in([_lazy.pending_of(tensor)])
            if not changed.isdisjoint(map(storage_of, inputs)):
                _lazy.compute(tensor)

    def _compute_pending(self) -> None:
        pending, self._pending = _alive(self._pending), []
        for tensor in pending:
            _lazy.compute(tensor)

    def _materialize(self, tensors: list[Tensor]) -> None:
        """Before a call that may do anything with these tensors."""
        self._compute_pending()
        self._expect_writes(tensors)
        for tensor in tensors:
            _lazy.materialize(tensor)

    def _materialize_all(self, arguments: Any) -> None:
        """Before a call that may also reach tensors which are not among its arguments."""
        tensors, self._lazy_tensors = _alive(self._lazy_tensors), []
        self._compute_pending()
        for tensor in tensors:
            _lazy.materialize(tensor)
        with without_overrides():
            self._expect_writes(tensors_in(arguments))

    def _expect_writes(self, tensors: list[Tensor]) -> None:
        """Before a call that may write to these tensors, or hand out their memory."""
        self._pass.cache.mark_volatile(tensors)
        self._recomputed.save_those_made_from(tensors)


def _alive(references: list[weakref.ref[Tensor]]) -> list[Tensor]:
    tensors = [reference() for reference in references]
    return [each for each in tensors if each is not None]
