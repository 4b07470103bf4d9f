"""From what a user typed for one option to a value of its type."""

import reprlib
import types
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from .._errors import InputError, unknown
from ..attacks import parse_number
from ._schema import Config

_MAX_DEPTH = 8
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LOWER_CASE = ("augment.", "output.trackers", "data.interpolation", "execution.device")


class Option(NamedTuple):
    kind: Any
    default: Any


@cache
def options() -> dict[str, Option]:
    """Every option by its dotted name, in the order of the schema."""
    table = {}
    for section, kind in get_type_hints(Config).items():
        hints = get_type_hints(kind)
        for each in fields(kind):
            default = each.default_factory() if each.default is MISSING else each.default  # type: ignore[operator]
            table[f"{section}.{each.name}"] = Option(hints[each.name], default)
    return table


def known_key(key: str) -> str:
    """An option's name as the schema spells it, or an error that offers the nearest."""
    name = key.strip().lower().replace("-", "_")
    if name in options():
        return name
    if alike := [each for each in options() if each.endswith(f".{name.rpartition('.')[2]}")]:
        raise InputError(f"Unknown option {key!r}. Did you mean {' or '.join(map(repr, alike))}?")
    raise unknown("option", key, options())


def parse(key: str, value: Any) -> Any:
    """The value for an option. Fractions are numbers, and "none" unsets."""
    kind = options()[key].kind
    if key.startswith(_LOWER_CASE):
        value = [_lower(each) for each in value] if isinstance(value, list) else _lower(value)
    try:
        return _convert(kind, value)
    except (TypeError, OverflowError, InputError):
        if get_origin(kind) is Literal and isinstance(value, str):
            raise unknown(key, value, get_args(kind)) from None
        raise InputError(f"{key} must be {wording(kind)}, but is {reprlib.repr(value)}.") from None


def wording(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return ", or ".join(map(wording, arguments))
    if origin is Literal:
        return ", ".join(arguments)
    if origin is tuple:
        count = "a list" if arguments[-1] is Ellipsis else f"a list of {len(arguments)}"
        return f"{count} (each {wording(arguments[0])})"
    return "a table" if origin is dict else _WORDS.get(kind, "none")


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if origin in (Union, types.UnionType):
        for each in sorted(arguments, key=lambda each: each is not type(None)):
            try:
                return _convert(each, value)
            except (TypeError, InputError):
                continue
    elif origin is Literal:
        spelled = {choice.replace("-", "").replace("_", ""): choice for choice in arguments}
        return spelled.get((word or "").replace("-", "").replace("_", "")) or _refuse()
    elif origin is tuple:
        if isinstance(value, str):
            value = [] if word in ("", "none") else [part.strip() for part in value.split(",")]
        items = value if isinstance(value, (list, tuple)) else [value]
        if arguments[-1] is Ellipsis or len(items) == len(arguments):
            return tuple(_convert(arguments[0], item) for item in items)
    elif origin is dict and isinstance(value, dict):
        return _plain(value, 0)
    elif kind is type(None) and (value is None or word == "none"):
        return None
    elif kind is bool and (isinstance(value, bool) or word in ("true", "false")):
        return value if isinstance(value, bool) else word == "true"
    elif kind is str and isinstance(value, str):
        return value
    elif (
        kind in (int, float)
        and isinstance(value, (int, float, str))
        and not isinstance(value, bool)
    ):
        number = value if kind is int and isinstance(value, int) else parse_number(value)
        if kind is float or number == int(number):
            return kind(number)
    return _refuse()


def _plain(value: Any, depth: int) -> Any:
    """A constructor's arguments, which must survive a trip through JSON."""
    if depth < _MAX_DEPTH and isinstance(value, dict):
        return {name: _plain(each, depth + 1) for name, each in value.items()}
    if depth < _MAX_DEPTH and isinstance(value, (list, tuple)):
        return [_plain(each, depth + 1) for each in value]
    return value if isinstance(value, (bool, int, float, str)) else _refuse()


def _refuse() -> Any:
    raise TypeError


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
