"""A user's own model, named as FILE.py:FACTORY or package.module:FACTORY."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..errors import InputError
from ..plugins import call_factory, is_factory, pin

__all__ = ["is_factory", "pin", "run_factory"]


def run_factory(
    name: str, sha256: str | None, options: Mapping[str, Any] | None = None
) -> nn.Module:
    """Call the factory, if its file still has this digest."""
    if pin(name)[1] != sha256:
        raise InputError(f"The file of {name} differs from the one that the model's spec records.")
    built = call_factory(name, options=options, fresh=True)
    if not isinstance(built, nn.Module):
        raise InputError(f"{name} must return an nn.Module, but gave {type(built).__name__}.")
    if any(map(nn.parameter.is_lazy, built.parameters())):
        raise InputError(f"{name} has lazy layers. Call the model once before you return it.")
    return built
