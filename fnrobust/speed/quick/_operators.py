"""Registering kernels as torch's operators, so that they compile and vmap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch_internals.tracing import is_plain_eager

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

        def each(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
            def member(i: int) -> Tensor:
                pairs = zip(arguments, axes, strict=False)
                return registered(*[a.select(d, i) if isinstance(d, int) else a for a, d in pairs])

            return torch.stack([member(i) for i in range(info.batch_size)]), 0

        torch.library.register_fake(registered, shape, lib=_LIBRARY)
        torch.library.register_vmap(registered, each, lib=_LIBRARY)

        def call(first: Tensor, *more: Any) -> Tensor:
            direct = is_plain_eager() and type(first) is Tensor and not torch.is_grad_enabled()
            return (function if direct else registered)(first, *more)

        return call

    return register
