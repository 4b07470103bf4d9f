"""Deciding whether a torch call can be fused: it may begin a fused layer, or extend one.

`mode.py` asks for each call. The answer is the step to record, or None for the plain call. A step
is known by its kind and by the number of convolutions before it in the pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..kernels.layout import is_channels_last
from ..layers import Convolution, Layer, Normalization, normalization
from ..layers.steps import Step, StepId
from . import _calls
from ._autograd import StepCall
from ._lazy import LazyTensor, StepRecord, pending_of, prepare_to_read, should_be_contiguous


def begin_normalization(
    func: _calls.Function, args: Any, kwargs: Any, convolutions_so_far: int
) -> StepCall | None:
    """A batch norm or a SiLU that joins no layer, and so begins one."""
    x = args[0]
    if not x.is_contiguous(memory_format=torch.channels_last) or is_autocast(x):
        return None
    read = normalization.from_silu if func is F.silu else normalization.from_batch_norm
    layer = read(*args, **kwargs)
    if layer is None:
        return None
    record = StepRecord(StepId(convolutions_so_far, "normalization"))
    return StepCall(layer, record, should_be_contiguous(x) or x.is_contiguous())


def join(
    func: _calls.Function, args: Any, kwargs: Any, tensors: list[Tensor], convolutions_so_far: int
) -> StepCall | None:
    """A call that a pending layer among its arguments can take in."""
    step, in_place = _calls.JOINING[func], _calls.is_in_place(func, kwargs)
    previous, *rest = args
    if not _can_be_joined(previous):
        commutes = step == "residual" and len(rest) == 1 and not in_place
        if not (commutes and _can_be_joined(rest[0])):
            return None
        previous, rest = rest[0], [previous]
    others = [each for each in tensors if each is not previous]
    if len(others) < len(tensors) - 1:  # It is given twice, as in `y + y`.
        return None
    layer = _with_step(previous, step, rest, kwargs)
    if layer is None:
        return None
    for tensor in others:
        prepare_to_read(tensor)
    state = previous.lazy
    state.was_read = True
    state.record.joins += 1
    record = StepRecord(StepId(convolutions_so_far, step), previous=state.record)
    return StepCall(layer, record, state.should_be_contiguous, previous, in_place)


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def _with_step(previous: Any, step: Step, args: list[Any], kwargs: Any) -> Layer | None:
    """The layer of `previous` with one more step, whose other arguments these are."""
    layer = previous.lazy.pending.layer
    if step in ("relu", "silu"):
        return None if args or kwargs.keys() - {"inplace"} else layer.with_activation(step)
    if step == "pool" and isinstance(layer, Normalization):
        return layer.with_avg_pool2d(*args, **kwargs)
    if step == "folded_norm" and isinstance(layer, Convolution):
        return layer.with_batch_norm(*args, **kwargs)
    if step == "residual" and isinstance(layer, Convolution) and len(args) == 1 and not kwargs:
        return layer.with_residual(args[0]) if _same_layout_in_torch(previous, args[0]) else None
    return None


def _can_be_joined(value: Any) -> bool:
    """Whether it is pending, and the gradient of a next step would lead to its layer."""
    pending = pending_of(value)
    if pending is None or pending.grad_enabled != torch.is_grad_enabled():
        return False
    if pending.requires_grad != value.requires_grad:
        return False
    # An `autograd.Function` that has returned the tensor has put its own node in place of ours.
    node = value.grad_fn
    return node is None or getattr(node, "record", None) is value.lazy.record


def _same_layout_in_torch(pending: Tensor, other: Any) -> bool:
    """Whether the two terms of a sum would have the same layout if nothing were fused."""
    if not isinstance(other, Tensor):
        return False
    if should_be_contiguous(pending) != should_be_contiguous(other):
        return False
    return type(other) is LazyTensor or (other.ndim == 4 and is_channels_last(other))
