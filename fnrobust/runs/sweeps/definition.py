"""Whether two methods are the same code with the same values, so that one step can train both.

The probe that resuming uses would not do here. It may miss a difference, and a run in a stack would
then be trained with another run's method. This comparison errs the other way, at a cost in time.
"""

from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_PLAIN = (int, float, str, bytes, type(None), frozenset)


def definition(thing: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """A value that is equal for functions with the same code and the same captured values.

    So a method that is written inside a sweep's `make` equals itself at another point, unless it
    captures something that differs between them. What cannot be looked into counts by identity.

    Args:
        enclosing: The ids of the objects that hold this one, by which a cycle is noticed.
    """
    if isinstance(thing, _PLAIN):
        return type(thing), thing
    if isinstance(thing, FunctionType) and hasattr(thing, "same_as"):
        return thing.same_as  # A method that was built from a configuration says what it is.
    if id(thing) in enclosing:
        return enclosing.index(id(thing))
    parts = _parts(thing)
    if parts is None:
        return "object", id(thing)
    code = (thing.__code__, id(thing.__globals__)) if isinstance(thing, FunctionType) else None
    return type(thing), code, *(definition(part, (*enclosing, id(thing))) for part in parts)


def _parts(thing: Any) -> list[Any] | None:
    """The values that an object holds, or None if they cannot all be known."""
    if isinstance(thing, FunctionType):
        return [thing.__defaults__, thing.__kwdefaults__, *_captured(thing)]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, (tuple, list)):
        return list(thing)
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    if is_dataclass(thing) and not isinstance(thing, type):
        return [getattr(thing, field.name) for field in fields(thing)]
    is_ours = type(thing).__module__.startswith("fnrobust.")
    if is_ours and not isinstance(thing, nn.Module) and hasattr(thing, "__dict__"):
        return [vars(thing)]
    return None


def _captured(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not yet set.
            values.append(cell.cell_contents)
    return values
