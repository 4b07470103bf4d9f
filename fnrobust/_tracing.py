"""Living with the compiler and with torch.func."""

from typing import Any, TypeVar

import torch

T = TypeVar("T")


def is_plain_eager() -> bool:
    """False while torch.compile traces, and inside `vmap` or another torch.func transform."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def replaceable(kind: type[T]) -> type[T]:
    """Give a named tuple a `_replace` that compiles. In torch 2.11 its own returns `()`."""

    def replace(self: Any, **fields: Any) -> Any:
        return type(self)(**{**dict(zip(self._fields, self, strict=True)), **fields})

    kind._replace = replace  # type: ignore[attr-defined]
    return kind
