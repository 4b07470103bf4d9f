"""Merging layers of settings into a `Config`: defaults, a recipe, a file, and flags."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import InputError
from ...plugins import authorise, is_factory
from ..sections.base import StoredCode
from ..sections.conditions import Condition
from ..sections.objective import OBJECTIVES
from ..sections.schema import (
    SECTIONS_WITH_CODE,
    Config,
    Values,
    all_options,
    from_values,
    resolve,
    selector_key,
)
from .keys import table_entry
from .recipes import Warn, adapt_recipe

log = logging.getLogger("fnrobust")

_ALTERNATIVES = [
    ("attack.step_size", "attack.step_ratio"),
    ("data.repeats", "data.epoch_size"),
    ("model.pretrained", "model.weights"),
]
"""Two ways to set one thing. A layer may give one, which replaces the other of earlier layers."""

_OFF = {"objective.smoothing": 0.0, "attack.smoothed": False, "validation.closing_images": 0}
"""Values that ask for nothing to be done. An idle option may have them, as it may its default."""


class Layer(NamedTuple):
    """Settings from one place.

    Attributes:
        is_default: Nobody chose the values. They lie under all other layers.
        stored_at: The file, if a run wrote it and not the user.
    """

    values: Values
    is_recipe: bool = False
    is_default: bool = False
    stored_at: str | None = None


def merge(layers: Sequence[Layer], warn: Warn = log.warning) -> Config:
    """The configuration in which each layer overrides those before it.

    An option that would not act is refused, unless a later layer made it idle.

    Args:
        warn: Is told what a recipe gives up, or keeps in doubt, because of a later layer.
    """
    defaults = [layer for layer in layers if layer.is_default]
    chosen = _with_implied([layer for layer in layers if not layer.is_default])
    values: Values = {}
    for layer in defaults:
        _overlay(values, layer.values)
    set_by: dict[str, int] = {}  # The position of the last layer that set each option.
    for position, layer in enumerate(chosen):
        given = layer.values
        if layer.is_recipe:
            given = adapt_recipe(given, _overrides(chosen[position + 1 :]), warn)
        _overlay(values, given)
        set_by.update({_option_of(key): position for key in given})
    _refuse_idle_options(values, set_by)
    return _with_stored_code(from_values(values), [*defaults, *chosen])


def silent(text: str) -> None:
    """A `warn` for a merge that is repeated elsewhere."""


def _with_implied(layers: list[Layer]) -> list[Layer]:
    """The layer that chooses the objective also sets what that implies, unless the user does."""
    choosing = [layer for layer in layers if "objective.name" in layer.values]
    if not choosing:
        return layers
    last, typed = choosing[-1], _overrides(layers)
    objective = next(part for part in OBJECTIVES if part.match(last.values["objective.name"]))
    implied = {key: value for key, value in objective.implies.items() if key not in typed}
    completed = last._replace(values=implied | last.values)
    return [completed if layer is last else layer for layer in layers]


def _option_of(key: str) -> str:
    entry = table_entry(key)
    return entry[0] if entry else key


def _overrides(layers: Sequence[Layer]) -> Values:
    return {k: v for layer in layers if not layer.is_recipe for k, v in layer.values.items()}


def _overlay(values: Values, given: Values) -> None:
    """Write one layer's values over `values`. An entry of a table keeps the table's others."""
    for first, second in _ALTERNATIVES:
        if _asks_for(given, first) and _asks_for(given, second):
            raise InputError(f"Give either {first} or {second}, not both.")
        if _asks_for(given, first):
            values.pop(second, None)
        if _asks_for(given, second):
            values.pop(first, None)
    for key, value in given.items():
        if entry := table_entry(key):
            table, name = entry
            values[table] = {**values.get(table, {}), name: value}
        else:
            values[key] = value


def _asks_for(values: Values, key: str) -> bool:
    """Whether the option is there with a value that is neither its default nor off."""
    if key not in values:
        return False
    default = all_options()[key].default
    return values[key] not in (default, _OFF.get(key, default))


def _refuse_idle_options(values: Values, set_by: dict[str, int]) -> None:
    idle = resolve(values).idle

    def cause(condition: Condition) -> int:
        """The last layer that has a part in the condition's failing."""
        positions = [set_by.get(key, -1) for key in condition.keys]
        positions += [cause(idle[k]) for k in condition.keys if k in idle and _asks_for(values, k)]
        return max(positions)

    for key, condition in idle.items():
        if key in set_by and _asks_for(values, key) and cause(condition) <= set_by[key]:
            raise InputError(f"{key} would have no effect. It acts only when {condition.wording}.")


def _with_stored_code(config: Config, layers: Sequence[Layer]) -> Config:
    """Mark each factory that only a stored file asks for, so that it is not run on that word."""
    stored_values: Values = {}
    for layer in layers:
        if layer.stored_at is not None:
            _overlay(stored_values, layer.values)
    marked: dict[str, Any] = {}
    for section in SECTIONS_WITH_CODE:
        key, instance = selector_key(section), getattr(config, section)
        name = getattr(instance, instance.selector)
        if not is_factory(name):
            continue
        origin = [layer.stored_at for layer in layers if key in layer.values][-1]
        if origin is not None:
            stored = StoredCode(name, stored_values.get(f"{section}.options", {}), origin)
            marked[section] = replace(instance, stored=stored)
    return replace(config, **marked)


def check_trust(config: Config, trust_code: bool) -> None:
    """Refuse code that only a stored file names, unless the user made the run or trusts it."""
    for section in SECTIONS_WITH_CODE:
        instance = getattr(config, section)
        stored = getattr(instance, "stored", None)
        name = getattr(instance, instance.selector)
        if stored is not None and stored.name == name:
            authorise(stored.name, stored.options, stored.origin, trust_code=trust_code)
