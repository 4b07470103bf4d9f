"""The recipes, and how one follows the user's choice of another model, attack or data set."""

import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePath

from ... import models
from ...errors import InputError, choose
from ...plugins import is_factory
from ...runs.experiment import is_object
from ..sections.schema import Values, all_options
from ..sections.values import Table

Warn = Callable[[str], None]

_FOLDER = Path(__file__).parent.parent / "recipes"

_CHOSEN_TO_SUIT = {
    "attack.name": (
        "attack.steps",
        "attack.step_size",
        "attack.step_ratio",
        "attack.start",
        "attack.options",
    ),
    "threat.norm": ("threat.eps", "validation.eps"),
    "data.source": ("data.size", "data.crop_fraction", "data.epoch_size", "data.val_size"),
    "model.name": ("model.pretrained",),
    "optimizer.name": ("optimizer.options",),
}
"""What a recipe chose to suit one option, and gives up when the user changes that option."""


def recipes() -> dict[str, str]:
    """The text of each recipe, by name. Its first line says what it is."""
    return {path.stem: path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.toml"))}


def recipe(name: str) -> str:
    """The text of one recipe, as a file to edit."""
    return choose("recipe", name, recipes())


def adapt_recipe(values: Values, overrides: Values, warn: Warn) -> Values:
    """A recipe's values, less those that do not suit the user's overrides."""
    changes = {}
    for key in _CHOSEN_TO_SUIT:
        if key in overrides and overrides[key] != values.get(key, all_options()[key].default):
            changes[key] = overrides[key]
    given_up = {each for key in changes for each in _CHOSEN_TO_SUIT[key]}
    kept = {key: value for key, value in values.items() if key not in given_up}
    if "model.name" in changes and "model.options" in kept and "model.options" not in overrides:
        kept["model.options"] = _options_for(changes["model.name"], kept["model.options"], warn)
    if "model.normalization" in kept and "model.normalization" not in overrides:
        kept["model.normalization"] = _normalization_for(changes, values, warn)
    return kept


def _options_for(model: str, options: Table, warn: Warn) -> Table:
    """Those of a recipe's `model.options` that another model takes."""
    if is_factory(model) or is_object(model):
        kept = {}
    elif not options or _takes_options(model, json.dumps(options)):
        kept = options
    else:
        models.model_defaults(model)  # An unknown name is an error of its own.
        kept = {k: v for k, v in options.items() if _takes_options(model, json.dumps({k: v}))}
    lost = [f"{name} = {value}" for name, value in options.items() if name not in kept]
    if lost:
        warn(f"The recipe's model.options {', '.join(lost)} do not apply to {model}: left out.")
    return kept


@cache
def _takes_options(model: str, options_as_json: str) -> bool:
    defaults = models.model_defaults(model)
    size = defaults.size if defaults else (32, 32)
    spec = models.ModelSpec(model, size=size, options=json.loads(options_as_json))
    try:
        models.create_model(spec, seed=0)
    except InputError:
        return False
    return True


def _normalization_for(changes: Values, values: Values, warn: Warn) -> str:
    """A recipe's normalisation, under another model or other data."""
    name = values["model.normalization"]
    if name in ("auto", "none", "data"):
        return name
    if is_object(changes.get("model.name")):
        warn(f"The recipe's normalisation, {name}, is left out: a module has its own.")
        return "auto"
    source, usual_source = changes.get("data.source"), values.get("data.source", "")
    if source and name != "half" and _data_set_name(source) != _data_set_name(usual_source):
        warn(
            f"The recipe's normalisation, {name}, is kept for {source}. To measure that of this "
            "data, add --set model.normalization=data."
        )
    return name


def _data_set_name(source: str) -> str:
    """The same for "cifar10" and "data/CIFAR-10"."""
    return re.sub(r"[^a-z0-9]", "", PurePath(source).stem.lower())
