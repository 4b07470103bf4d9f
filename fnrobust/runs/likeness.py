"""Copying a module."""

from torch import nn

from ..models import to_module


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module that `copy.deepcopy` refuses, such as one with weight norm."""
    return to_module(module, dict(module.named_parameters()), dict(module.named_buffers()))
