"""Reading and writing configurations as TOML."""

import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from ...errors import InputError, check_format, unknown
from ...migrate.config import CONFIG_VERSION, upgrade_config
from ...runs.storage.folder import BEST, LAST, STATE
from ...threats import parse_number
from ..sections.schema import Config, to_values
from .keys import parse_values
from .merge import Layer, merge
from .recipes import recipe, recipes

MAX_BYTES = 2**20

_MAX_DOTS_IN_A_LINE = 1000
"""tomllib takes quadratic time over a dotted key."""

_RADII = ("threat.eps", "attack.step_size", "validation.eps", "validation.step_size")


def load(
    source: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """The configuration of a recipe or a TOML file, with overrides such as `{"train.epochs": 3}`.

    A file may name a recipe to build on, as `recipe = "NAME"`. An option that would not act is
    refused, unless it comes from an earlier layer than the choice that made it idle.
    """
    return merge([*layers_of(source), Layer(parse_values(overrides or {}))])


def layers_of(source: str | PathLike[str] | None) -> list[Layer]:
    """The layers of a recipe or a file."""
    if source is None:
        return []
    name, path = str(source), Path(source).expanduser()
    if name.lower() in recipes() and not path.is_file():
        return _layers_of_recipe(name)
    looks_like_a_path = path.exists() or path.suffix or len(path.parts) > 1
    if not looks_like_a_path:
        raise unknown("recipe", name, recipes())
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    layers = read_layers(content, name)
    is_of_a_run = any(path.with_name(each).exists() for each in (STATE, LAST, BEST))
    if is_of_a_run:
        return [layer._replace(stored_at=str(path)) for layer in layers]
    return layers


def _layers_of_recipe(name: str) -> list[Layer]:
    return [layer._replace(is_recipe=True) for layer in read_layers(recipe(name).encode(), name)]


def read_layers(content: bytes, name: str) -> list[Layer]:
    """The layers of a file: the defaults of its format, the recipe that it names, and its own."""
    values = _flattened(_parse_toml(content, name))
    version = values.pop("format_version", CONFIG_VERSION)
    recipe_name = values.pop("recipe", None)
    check_format(name, version, CONFIG_VERSION)
    values, defaults = upgrade_config(values, version)
    try:
        layers = [Layer(defaults, is_default=True)] if defaults else []
        if recipe_name is not None:
            layers += _layers_of_recipe(str(recipe_name))
        return [*layers, Layer(parse_values(values))]
    except InputError as error:
        raise InputError(f"In {name}: {error}") from None


def _parse_toml(content: bytes, name: str) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        limit = f"{MAX_BYTES // 1024} KiB"
        raise InputError(f"{name} is past the limit of {limit} for a configuration.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    too_deep = InputError(f"{name} is nested too deeply to be a configuration.")
    if any(line.count(".") > _MAX_DOTS_IN_A_LINE for line in text.splitlines()):
        raise too_deep
    try:
        return tomllib.loads(text)
    except ValueError as error:
        hint = 'Text and fractions need quotes, as in eps = "8/255".'
        raise InputError(f"{name} is not valid TOML: {error}. {hint}") from None
    except RecursionError:
        raise too_deep from None


def _flattened(document: dict[str, Any]) -> dict[str, Any]:
    """The entries of the sections under their dotted names, and those above them in lower case."""
    values = {}
    for name, content in document.items():
        if isinstance(content, dict):
            values.update({f"{name}.{key}": value for key, value in content.items()})
        else:
            values[name.lower()] = content
    return values


def to_toml(config: Config) -> str:
    """A file with every option that acts, from which `load` gives the same configuration."""
    document: dict[str, Any] = {"format_version": CONFIG_VERSION}
    for key, value in to_values(config).items():
        if value is None:
            value = "none"
        elif key in _RADII and isinstance(value, float):
            value = as_written(value)
        section, _, name = key.partition(".")
        document.setdefault(section, {})[name] = value
    return tomli_w.dumps(document)


def as_written(radius: float) -> str | float:
    """A radius as so many 255ths, if it is exactly that and has no short decimal form."""
    fraction = f"{round(radius * 255)}/255"
    is_long = len(repr(radius)) > 8
    return fraction if is_long and parse_number(fraction) == radius else radius
