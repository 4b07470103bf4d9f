"""Registering kernels as torch's operators, so that they compile and vmap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....torch_internals.tracing import is_plain_eager

_LIBRARY = torch.library.Library("fnrobust", "FRAGMENT")


def operator(shape: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Make a function of CPU tensors an operator of its name. `shape` gives an empty result.

    Under `vmap` it runs once for each member. This is `torch.library.custom_op` without the
    wrappers that cost more than a small layer does, and that import the compiler. For the same
    reason, a call that needs nothing from the dispatcher goes straight to the function.
    """

    def register(function: Callable[..., Tensor]) -> Any:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
        _LIBRARY.impl(name, function, "CPU")
        registered = getattr(torch.ops.fnrobust, name).default

        def loop_over_members(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
            outputs = [registered(*_member(arguments, axes, i)) for i in range(info.batch_size)]
            return torch.stack(outputs), 0

        torch.library.register_fake(registered, shape, lib=_LIBRARY)
        torch.library.register_vmap(registered, loop_over_members, lib=_LIBRARY)

        def call(first: Tensor, *more: Any) -> Tensor:
            direct = is_plain_eager() and type(first) is Tensor and not torch.is_grad_enabled()
            return (function if direct else registered)(first, *more)

        return call

    return register


def _member(arguments: tuple[Any, ...], axes: Any, index: int) -> list[Any]:
    """One member's arguments. `vmap` gives an axis only for those that differ between members."""
    return [
        argument.select(axis, index) if isinstance(axis, int) else argument
        for argument, axis in zip(arguments, axes, strict=False)
    ]
