"""Whether two models or methods are the same but for their values, so that they can be stacked."""

from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ..models import to_module

_PLAIN = (int, float, str, bytes, type(None), frozenset)


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module that `copy.deepcopy` refuses, such as one with weight norm."""
    return to_module(module, dict(module.named_parameters()), dict(module.named_buffers()))


def architecture(module: nn.Module) -> Hashable:
    """The layers, their constants and the shapes of their tensors."""
    layers = [(type(layer).__qualname__, _constants(vars(layer))) for layer in module.modules()]
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return (*layers, *((name, t.shape, t.dtype, t.requires_grad) for name, t in tensors))


def definition(thing: Any, _above: tuple[int, ...] = ()) -> Any:
    """A value that is equal for functions with the same code and the same captured values.

    So a method that is written inside a sweep's `make` equals itself at another point, unless it
    captures something that differs between them. What cannot be looked into counts by identity.
    """
    if isinstance(thing, _PLAIN):
        return type(thing), thing
    if isinstance(thing, FunctionType) and hasattr(thing, "same_as"):
        return thing.same_as
    if id(thing) in _above:
        return _above.index(id(thing))
    if (parts := _parts(thing)) is None:
        return "object", id(thing)
    code = (thing.__code__, id(thing.__globals__)) if isinstance(thing, FunctionType) else None
    return type(thing), code, *(definition(part, (*_above, id(thing))) for part in parts)


def _parts(thing: Any) -> list[Any] | None:
    if isinstance(thing, FunctionType):
        return [thing.__defaults__, thing.__kwdefaults__, *captured(thing)]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, (tuple, list)):
        return list(thing)
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    if is_dataclass(thing) and not isinstance(thing, type):
        return [getattr(thing, each.name) for each in fields(thing)]
    ours = type(thing).__module__.startswith("fnrobust.") and not isinstance(thing, nn.Module)
    return [vars(thing)] if ours and hasattr(thing, "__dict__") else None


def captured(function: FunctionType) -> list[Any]:
    """The values of a function's free variables, less those that are not yet set."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            continue
    return values


def _constants(attributes: dict[str, Any]) -> str:
    plain = (int, float, str, tuple, list)
    return repr({k: v for k, v in attributes.items() if isinstance(v, plain) and k != "training"})
