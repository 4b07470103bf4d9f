"""Whether two modules are the same but for the values of their weights."""

from collections.abc import Hashable

from torch import nn


def architecture(module: nn.Module) -> Hashable:
    """The layers, their constants and the shapes of their tensors, as a value to compare."""
    layers = tuple((type(layer).__qualname__, _constants(layer)) for layer in module.modules())
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return layers, tuple((name, t.shape, t.dtype, t.requires_grad) for name, t in tensors)


def _constants(layer: nn.Module) -> str:
    constants = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, (int, float, str, tuple, list)) and name != "training"
    }
    return repr(constants)
