"""Reading the names and the values of options, as users type them."""

from collections.abc import Mapping
from typing import Any

from ...errors import InputError, key_and_value, unknown
from ...words import toml_or_text
from ..sections.schema import Values, all_options
from ..sections.values import Table, read_value

_LOWER_CASE = ("augment.", "output.trackers", "data.interpolation", "execution.device")
"""Options of the type text whose values are names, and so may be typed in any letter case."""


def table_entry(key: str) -> tuple[str, str] | None:
    """The table and the entry that a key such as `model.options.patch_size` names."""
    *parts, entry = key.strip().split(".", 2)
    table = ".".join(parts).lower()
    option = all_options().get(table)
    if option is None or option.kind != Table:
        return None
    return table, entry


def known_key(key: str) -> str:
    """An option's name as the schema spells it, or an error that offers the nearest."""
    if entry := table_entry(key):
        return ".".join(entry)
    name = key.strip().lower().replace("-", "_")
    if name in all_options():
        return name
    ending = "." + name.rpartition(".")[2]
    in_other_sections = [repr(each) for each in all_options() if each.endswith(ending)]
    if in_other_sections:
        raise InputError(f"Unknown option {key!r}. Did you mean {' or '.join(in_other_sections)}?")
    raise unknown("option", key, all_options())


def parse_values(given: Mapping[str, Any]) -> Values:
    """The values with the types of their options, under the keys as the schema spells them."""
    values: Values = {}
    for typed_key, value in given.items():
        key = known_key(str(typed_key))
        if key in values:
            raise InputError(f"{key} is given twice.")
        values[key] = _parse_value(key, value)
    return values


def _parse_value(key: str, value: Any) -> Any:
    if entry := table_entry(key):
        table, name = entry
        return _parse_value(table, {name: value})[name]
    return read_value(key, all_options()[key].kind, value, lower_case=key.startswith(_LOWER_CASE))


def assignment(text: str) -> tuple[str, Any]:
    """The two sides of `section.key=value`. The value is TOML, or else plain text."""
    key, typed = key_and_value(text, "a setting", "train.epochs=10")
    wants_text = not table_entry(key) and all_options()[known_key(key)].kind in (str, str | None)
    value = toml_or_text(typed)
    if wants_text and not isinstance(value, str):  # Such as a folder that is named 2024.
        return key, typed
    return key, value
