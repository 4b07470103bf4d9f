"""Taking gradients under `torch.inference_mode()`, where users often call an attack.

Autograd refuses to save a tensor that was made in that mode, so such tensors are copied.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..torch_internals.intercept import Intercept


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Let gradients be taken, also through tensors that were made in inference mode."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad(), Intercept(_call_with_copies):
        yield


def ordinary(value: Any) -> Any:
    """A copy of a tensor that was made in inference mode. Anything else comes back as it is."""
    if isinstance(value, Tensor) and value.is_inference():
        return value.clone()
    return value


def with_ordinary_tensors(function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`function(x)`, for a function that holds tensors made in inference mode."""
    with Intercept(_call_with_copies):
        return function(x)


def _call_with_copies(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Copy the arguments of each operation. Nothing else can reach those that a closure holds."""
    if torch.is_grad_enabled():
        args, kwargs = tree.map(ordinary, (args, kwargs))
    return func(*args, **kwargs)
