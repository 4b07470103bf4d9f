"""From what a user typed for one option to a value of its type."""

import reprlib
import types
from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from functools import cache, partial
from os import PathLike, fspath
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np
import pydantic

from ..attacks import parse_number
from ..errors import InputError, unknown
from ..plugins import is_factory
from ._schema import Config

_MAX_DEPTH = 8
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LOWER_CASE = ("augment.", "output.trackers", "data.interpolation", "execution.device")


class Option(NamedTuple):
    kind: Any
    default: Any

    @property
    def is_table(self) -> bool:
        return get_origin(self.kind) is dict

    @property
    def is_text(self) -> bool:
        return self.kind in (str, str | None)


@cache
def options() -> dict[str, Option]:
    """Every option by its dotted name, in the order of the schema."""
    table = {}
    for section, kind in get_type_hints(Config).items():
        hints = get_type_hints(kind, include_extras=True)
        for each in fields(kind):
            default = each.default_factory() if each.default is MISSING else each.default  # type: ignore[operator]
            table[f"{section}.{each.name}"] = Option(hints[each.name], default)
    return table


def table_entry(key: str) -> tuple[str, str] | None:
    """The table and the entry that a key such as `model.options.patch_size` names."""
    *parts, entry = key.strip().split(".", 2)
    table = ".".join(parts).lower()
    return (table, entry) if table in options() and options()[table].is_table else None


def known_key(key: str) -> str:
    """An option's name as the schema spells it, or an error that offers the nearest."""
    if entry := table_entry(key):
        return ".".join(entry)
    name = key.strip().lower().replace("-", "_")
    if name in options():
        return name
    if alike := [each for each in options() if each.endswith(f".{name.rpartition('.')[2]}")]:
        raise InputError(f"Unknown option {key!r}. Did you mean {' or '.join(map(repr, alike))}?")
    raise unknown("option", key, options())


def parse(key: str, value: Any) -> Any:
    """The value for an option. Fractions are numbers, and "none" unsets."""
    if entry := table_entry(key):
        return parse(entry[0], {entry[1]: value})[entry[1]]
    kind = options()[key].kind
    try:
        plain = _plain(value, key.startswith(_LOWER_CASE))
        return _adapter(kind).validate_python(plain)
    except (ValueError, OverflowError):
        if isinstance(value, str) and (known := choices(kind)):
            raise unknown(key, value, known) from None
        raise InputError(f"{key} must be {wording(kind)}, but is {reprlib.repr(value)}.") from None


def choices(kind: Any) -> tuple[str, ...]:
    """The names that an option of this type takes, if it takes names."""
    if get_origin(kind) is Annotated:
        return get_args(kind)[1].names
    return get_args(kind) if get_origin(kind) is Literal else ()


def wording(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return ", or ".join(map(wording, arguments))
    if known := choices(kind):
        return ", ".join(known) + ", or FILE.py:FACTORY" * _takes_factory(kind)
    if origin is tuple:
        count = "a list" if arguments[-1] is Ellipsis else f"a list of {len(arguments)}"
        return f"{count} (each {wording(arguments[0])})"
    return "a table" if origin is dict else _WORDS.get(kind, "none")


def _takes_factory(kind: Any) -> bool:
    return get_origin(kind) is Annotated and get_args(kind)[1].or_factory


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_as_typed(kind))


def _as_typed(kind: Any) -> Any:
    """The type for pydantic, with the ways in which people write each kind of value."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        ordered = sorted(arguments, key=lambda each: each is not types.NoneType)
        either = Union[tuple(map(_as_typed, ordered))]  # type: ignore[valid-type]  # noqa: UP007
        return Annotated[either, pydantic.Field(union_mode="left_to_right")]
    if known := choices(kind):
        return _read_by(partial(_name, known, _takes_factory(kind)), str)
    if origin is tuple:
        items = tuple(each if each is Ellipsis else _as_typed(each) for each in arguments)
        return _read_by(_items, tuple[items])  # type: ignore[valid-type]
    if kind in (int, float):
        return _read_by(_number, int if kind is int else pydantic.FiniteFloat)
    if kind is types.NoneType:
        return _read_by(lambda value: None if _word(value) == "none" else value, None)
    return dict[str, pydantic.JsonValue] if origin is dict else kind


def _read_by(reader: Callable[[Any], Any], kind: Any) -> Any:
    return Annotated[kind, pydantic.BeforeValidator(reader)]


def _word(value: Any) -> str | None:
    text = value.strip().lower() if isinstance(value, str) else None
    return text and text.replace("-", "").replace("_", "")


def _name(known: Collection[str], or_factory: bool, value: Any) -> str:
    if or_factory and is_factory(value):
        return str(value).strip()
    for name in known:
        if _word(name) == _word(value):
            return name
    raise ValueError


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return [] if _word(value) in ("", "none") else [part.strip() for part in value.split(",")]
    return value if isinstance(value, list) else [value]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError
    return parse_number(value) if isinstance(value, str) else value


def _plain(value: Any, lower: bool, depth: int = 0) -> Any:
    """Paths, tuples and NumPy's numbers as the values that a file could hold."""
    if depth > _MAX_DEPTH or (depth and value is None):  # TOML has no null.
        raise ValueError
    if isinstance(value, dict):
        return {name: _plain(each, lower, depth + 1) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each, lower, depth + 1) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PathLike):
        value = fspath(value)
    return value.lower() if lower and isinstance(value, str) else value
