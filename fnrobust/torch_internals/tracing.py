"""Living with the compiler and with torch.func. Only this package uses torch's private names."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base of all batch-norm layers."""


def is_plain_eager() -> bool:
    """False while torch.compile traces, and inside `vmap` or another torch.func transform."""
    return not (torch.compiler.is_compiling() or is_transformed())


def is_vmapped(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch._C._functorch.is_batchedtensor(x)


def is_vmapped_gradient(grad: Tensor) -> bool:
    """Whether it stands for several, as under `autograd.grad(..., is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_transformed() -> bool:
    """True inside `vmap` or another torch.func transform, compiled or not."""
    return torch._C._are_functorch_transforms_active()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless the 0-d `condition` holds, without making the host wait for it."""
    torch._assert_async(condition, message)


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, but importing the compiler only if it is in use."""
    disabled = torch._disable_dynamo(function)

    def call(*args: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args)

    return call  # type: ignore[return-value]


def foreach(op: str) -> Callable[..., Any]:
    """The form of `torch.<op>` that takes lists of tensors, and launches one kernel for all."""
    return getattr(torch, f"_foreach_{op}")


def buffers_of(layer: nn.Module) -> dict[str, Any]:
    """The dictionary in which a layer keeps its own buffers."""
    return layer._buffers


def active_modes() -> list[TorchFunctionMode]:
    """The modes that this thread has entered, the outermost first."""
    return torch.overrides._get_current_function_mode_stack()


def writes_to(tensor: Tensor) -> int:
    """A count that rises whenever the tensor is changed in place."""
    return tensor._version


def graph_is_retained() -> bool:
    """During a backward pass, whether it was asked to keep the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def replaceable(kind: type[T]) -> type[T]:
    """Give a named tuple a `_replace` that compiles. In torch 2.11 its own returns `()`."""

    def replace(self: Any, **fields: Any) -> Any:
        return type(self)(**{**dict(zip(self._fields, self, strict=True)), **fields})

    kind._replace = replace  # type: ignore[attr-defined]
    return kind


def vary_rows(tensor: torch.Tensor) -> None:
    """Ask the compiler for code that takes any number of rows of this input."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
