"""torch.compile, as this library calls it."""

import os
import shutil
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, backend: str = "inductor", *, dynamic: bool | None = False) -> F:
    """`function`, compiled, by default for fixed shapes, with a cache of its own.

    The compiler counts recompilations for each code object, and falls back to eager after
    eight. Without a new code object, all the models of a process would share that allowance.
    """

    def region(*args: Any) -> Any:
        return function(*args)

    code = region.__code__.replace()
    fresh = types.FunctionType(code, globals(), closure=region.__closure__)
    options = _options() if backend == "inductor" else None
    return torch.compile(fresh, dynamic=dynamic, backend=backend, options=options)  # type: ignore[return-value]


def has_compiler() -> bool:
    """Whether the C++ compiler that inductor would call is there."""
    usual = "clang++" if sys.platform == "darwin" else "g++"
    return shutil.which(os.environ.get("CXX", usual)) is not None


def _options() -> dict[str, Any]:
    from ._rewrite import Rewrite

    return {
        # Every leaf's update reads the rate, and trying to fuse all such pairs takes minutes.
        "max_fusion_buffer_group_pairwise_attempts": 16,
        "post_grad_custom_post_pass": Rewrite(),
    }


@contextmanager
def tf32_products(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in a GPU's matrix products.

    Torch has an old switch and a new one, and raises if the old is read while they disagree.
    Inductor reads it. Setting the old one sets both.
    """
    matmul = torch.backends.cuda.matmul
    if ((before := matmul.fp32_precision) == "tf32") == allowed:
        yield
        return
    matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = not allowed
        matmul.fp32_precision = before
