"""Layers of settings, merged into a `Config`: defaults, a recipe, a file, and overrides."""

import logging
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from ..attacks import parse_number
from ..errors import InputError, check_format, choose, unknown
from ..runs.storage.folder import BEST, LAST, STATE
from ._conditions import CONDITIONS, OFF, RIVALS, TIED
from ._following import Note, followed
from ._former import defaults_under
from ._schema import Config
from ._trust import stored_names
from ._values import known_key, options, parse, table_entry

log = logging.getLogger("fnrobust")

FORMAT_VERSION = 2
"""The second has other defaults than the first, which `_former.py` lists."""

MAX_BYTES = 2**20

Values = dict[str, Any]
"""Values by their dotted names."""

_RECIPES = Path(__file__).parent / "recipes"
_FRACTIONS = ("threat.eps", "attack.step_size", "validation.eps", "validation.step_size")

_DEFAULT = -1
"""The origin of a value that no layer chose."""


class Layer(NamedTuple):
    """Settings from one place.

    Attributes:
        stored_at: The file, if a run wrote it and not the user.
        is_default: Nobody chose the values, so those that would not act are dropped.
    """

    values: Values
    is_recipe: bool = False
    stored_at: str | None = None
    is_default: bool = False


def recipes() -> dict[str, str]:
    """The text of each recipe, by name. Its first line says what it is."""
    return {path.stem: path.read_text("utf-8") for path in sorted(_RECIPES.glob("*.toml"))}


def recipe(name: str) -> str:
    """The text of one recipe, as a file to edit."""
    return choose("recipe", name, recipes())


def load(
    source: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """The configuration of a recipe or a TOML file, with overrides such as `{"train.epochs": 3}`.

    A file may name a recipe to build on, as `recipe = "NAME"`. An option that would not act is
    refused, unless it comes from an earlier layer than the choice that made it idle.
    """
    return merge([*layers_of(source), Layer(parsed(overrides or {}))])


def layers_of(source: str | PathLike[str] | None) -> list[Layer]:
    if source is None:
        return []
    path, known = Path(source).expanduser(), recipes()
    if str(source).lower() in known and not path.is_file():
        return read(known[str(source).lower()].encode(), str(source), is_recipe=True)
    if not (path.exists() or path.suffix or len(path.parts) > 1):
        raise unknown("recipe", str(source), known)
    try:
        with path.open("rb") as file:
            layers = read(file.read(MAX_BYTES + 1), str(source))
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    of_a_run = any(path.with_name(name).exists() for name in (STATE, LAST, BEST))
    return [layer._replace(stored_at=str(path)) for layer in layers] if of_a_run else layers


def read(content: bytes, name: str, *, is_recipe: bool = False) -> list[Layer]:
    """The layers of a file: those of the recipe that it names, and then its own."""
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{name} is past the limit of {MAX_BYTES // 1024} KiB for a configuration."
        )
    try:
        text = content.decode("utf-8-sig")
        if any(line.count(".") > 1000 for line in text.splitlines()):
            raise RecursionError  # The parser takes quadratic time over a dotted key.
        document = tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except ValueError as error:
        hint = 'Text and fractions need quotes, as in eps = "8/255".'
        raise InputError(f"{name} is not valid TOML: {error}. {hint}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be a configuration.") from None
    top = {key.lower(): key for key in document}
    version, base_name = (
        document.pop(top.get(key, key), None) for key in ("format_version", "recipe")
    )
    check_format(name, FORMAT_VERSION if version is None else version, FORMAT_VERSION)
    flat = {}
    for section, entries in document.items():
        inner = entries.items() if isinstance(entries, dict) else [("", entries)]
        flat.update({f"{section}.{key}".rstrip("."): value for key, value in inner})
    try:
        base = [] if base_name is None else [recipe(str(base_name)).encode()]
        below = [layer for text in base for layer in read(text, str(base_name), is_recipe=True)]
        own = parsed(flat)
        if version == 1:
            below.insert(0, Layer(defaults_under(own), is_default=True))
        return [*below, Layer(own, is_recipe)]
    except InputError as error:
        raise InputError(f"In {name}: {error}") from None


def parsed(given: Mapping[str, Any]) -> Values:
    values: Values = {}
    for key, value in given.items():
        if (name := known_key(str(key))) in values:
            raise InputError(f"{name} is given twice.")
        values[name] = parse(name, value)
    return values


def assignment(text: str) -> tuple[str, Any]:
    """The two sides of `section.key=value`. The value is TOML, or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"Write a setting as section.key=value, not {text!r}.")
    is_text = not table_entry(key) and options()[known_key(key)].is_text
    try:
        read = tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key, value
    return key, value if is_text and not isinstance(read, str) else read


def merge(layers: list[Layer], note: Note = log.warning) -> Config:
    """The configuration in which each layer overrides those before it.

    Args:
        note: Is told what a recipe gives up, or keeps in doubt, because of a later layer.
    """
    values = {key: option.default for key, option in options().items()}
    origin = dict.fromkeys(values, _DEFAULT)

    def drop(key: str, depth: int) -> None:
        values[key], origin[key] = options()[key].default, depth

    for depth, layer in enumerate(layers):
        if layer.is_default:
            values.update({k: v for k, v in layer.values.items() if origin[k] == _DEFAULT})
            continue
        if not layer.is_recipe:
            inherited = {
                k: values[k] for k, at in origin.items() if at >= 0 and layers[at].is_recipe
            }
            changes = {k: v for k, v in layer.values.items() if v != values.get(k, v)}
            for key in (each for k in changes for each in TIED.get(k, ()) if each in inherited):
                drop(key, depth)
            values.update(followed(inherited, layer.values, changes, note))
        for pair in RIVALS:
            given = [k for k in pair if layer.values.get(k) not in (None, options()[k].default)]
            if len(given) == 2:
                raise InputError(f"Give either {pair[0]} or {pair[1]}, not both.")
            for key in set(pair) - set(given) if given else ():
                drop(key, depth)
        for key, value in layer.values.items():
            if entry := table_entry(key):
                key, value = entry[0], {**values[entry[0]], entry[1]: value}
            values[key], origin[key] = value, depth
    for key, condition in CONDITIONS:
        if values[key] == options()[key].default or condition.is_met(values):
            continue
        cause = max(origin[k] for k in condition.on if k != key)
        was_asked_for = origin[key] != _DEFAULT and cause <= origin[key]
        if was_asked_for and (key, values[key]) not in OFF.items():
            raise InputError(f"{key} would have no effect. It acts only when {condition.wording}.")
        drop(key, cause)
    return from_values(values | {k: name for k, name in stored_names(layers) if name == values[k]})


def unheard(text: str) -> None:
    """A `note` for a merge that another repeats."""


def from_values(values: Values) -> Config:
    sections = {}
    for section in fields(Config):
        prefix = f"{section.name}."
        own = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
        sections[section.name] = type(getattr(Config, section.name))(**own)
    return Config(**sections)


def to_values(config: Config) -> Values:
    """Every option that acts."""
    values = {}
    for key in options():
        section, _, name = key.partition(".")
        values[key] = getattr(getattr(config, section), name)
    idle = {key for key, c in CONDITIONS if not c.is_met(values)}
    return {key: value for key, value in values.items() if key not in idle}


def updated(config: Config, changes: Values) -> Config:
    """A configuration with other values. Changes to idle options are left out."""
    values = to_values(config)
    return from_values({key: changes.get(key, value) for key, value in values.items()})


def to_toml(config: Config) -> str:
    """A file with every option that acts, from which `load` gives the same configuration."""
    document: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for key, value in to_values(config).items():
        section, _, name = key.partition(".")
        if key in _FRACTIONS and isinstance(value, float):
            value = as_written(value)
        document.setdefault(section, {})[name] = "none" if value is None else value
    return tomli_w.dumps(document)


def as_written(radius: float) -> str | float:
    """A radius as so many 255ths, if that is what it is."""
    text = f"{round(radius * 255)}/255"
    return text if len(repr(radius)) > 8 and parse_number(text) == radius else radius
