"""Reading what a user typed for an option as a value of the option's type.

pydantic does the checking. This module adds the ways in which people write values: fractions for
numbers, "none" for None, commas for lists, and names in any letter case.
"""

import reprlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np
import pydantic

from ...errors import InputError, unknown
from ...threats import parse_number

Auto = Literal["auto"]
"""A value that is settled from the data and the other options, when the experiment is built."""

Table = dict[str, Any]

_MAX_DEPTH = 8
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "none",
}


class Names(NamedTuple):
    """Marks, in `Annotated[str, …]`, an option that chooses a part.

    Attributes:
        listed: The names to show in messages.
        match: From what was typed to the name as it is stored, or None if no part has that name.
    """

    listed: tuple[str, ...]
    match: Callable[[str], str | None]


def read_value(key: str, kind: Any, value: Any, *, lower_case: bool = False) -> Any:
    """`value` as the type `kind`, or an `InputError` that names `key`."""
    try:
        return _adapter(kind).validate_python(_as_toml_value(value, lower_case))
    except (ValueError, OverflowError):
        names = _listed_names(kind)
        if names and isinstance(value, str):
            raise unknown(key, value, names) from None
        raise InputError(f"{key} must be {describe(kind)}, but is {reprlib.repr(value)}.") from None


def describe(kind: Any) -> str:
    """A type in words, such as "a whole number, or auto"."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(map(describe, arguments))
    if origin in (Annotated, Literal):
        return ", ".join(_listed_names(kind))
    if origin is tuple:
        count = "a list" if arguments[-1] is Ellipsis else f"a list of {len(arguments)}"
        return f"{count} (each {describe(arguments[0])})"
    if origin is dict:
        return "a table"
    return _TYPE_NAMES[kind]


def find_name(names: Iterable[str], text: str) -> str | None:
    """The name that `text` spells, whatever its letter case, hyphens and underscores."""
    for name in names:
        if _simplified(name) == _simplified(text):
            return name
    return None


def _simplified(text: str) -> str:
    return text.strip().lower().replace("-", "").replace("_", "")


def _listed_names(kind: Any) -> tuple[str, ...]:
    if get_origin(kind) is Annotated:
        return get_args(kind)[1].listed
    return get_args(kind) if get_origin(kind) is Literal else ()


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_lenient(kind))


def _lenient(kind: Any) -> Any:
    """The type for pydantic, with a reader in front of each kind of value."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        # None is tried first, or an optional text would take "none" as text.
        ordered = sorted(arguments, key=lambda each: each is not NoneType)
        either = Union[tuple(map(_lenient, ordered))]  # type: ignore[valid-type]  # noqa: UP007
        return Annotated[either, pydantic.Field(union_mode="left_to_right")]
    if origin is Annotated:
        return _with_reader(str, partial(_read_name, arguments[1].match))
    if origin is Literal:
        return _with_reader(str, partial(_read_name, partial(find_name, arguments)))
    if origin is tuple:
        items = tuple(each if each is Ellipsis else _lenient(each) for each in arguments)
        return _with_reader(tuple[items], _read_list)  # type: ignore[valid-type]
    if origin is dict:
        return dict[str, pydantic.JsonValue]
    if kind is int:
        return _with_reader(int, _read_number)
    if kind is float:
        return _with_reader(pydantic.FiniteFloat, _read_number)
    if kind is NoneType:
        return _with_reader(None, _read_none)
    return kind


def _with_reader(kind: Any, reader: Callable[[Any], Any]) -> Any:
    return Annotated[kind, pydantic.BeforeValidator(reader)]


def _read_name(match: Callable[[str], str | None], value: Any) -> str:
    name = match(value) if isinstance(value, str) else None
    if name is None:
        raise ValueError("It is not one of the names.")
    return name


def _read_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if _simplified(value) in ("", "none"):
        return []
    return [item.strip() for item in value.split(",")]


def _read_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("True and false are not numbers.")
    return parse_number(value) if isinstance(value, str) else value


def _read_none(value: Any) -> Any:
    if isinstance(value, str) and _simplified(value) == "none":
        return None
    return value


def _as_toml_value(value: Any, lower_case: bool, depth: int = 0) -> Any:
    """Paths, tuples and NumPy's numbers as the values that a file could hold."""
    if depth > _MAX_DEPTH:
        raise ValueError("It is nested too deeply.")
    if value is None and depth > 0:
        raise ValueError("TOML has no null to put in a list or a table.")
    if isinstance(value, dict):
        return {name: _as_toml_value(each, lower_case, depth + 1) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_toml_value(each, lower_case, depth + 1) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PathLike):
        value = fspath(value)
    if lower_case and isinstance(value, str):
        return value.lower()
    return value
