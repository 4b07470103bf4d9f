"""How a recipe follows another model or other data."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from .. import models
from ..errors import InputError
from ..plugins import is_factory
from ..runs.experiment import is_object

Note = Callable[[str], None]


def followed(
    recipe: Mapping[str, Any], given: Mapping[str, Any], changes: Mapping[str, Any], note: Note
) -> dict[str, Any]:
    """What becomes of a recipe's values under `given`, of which `changes` differ from them."""
    values: dict[str, Any] = {}
    if (model := changes.get("model.name")) and "model.options" not in given:
        values["model.options"] = _options_for(model, recipe.get("model.options"), note)
        values = values if "model.options" in recipe else {}
    normalization = recipe.get("model.normalization", "auto")
    if "model.normalization" in given or normalization in ("auto", "none", "data"):
        return values
    if is_object(model):
        note(f"The recipe's normalisation, {normalization}, is left out: a module has its own.")
        return {**values, "model.normalization": "auto"}
    source, usual = changes.get("data.source"), recipe.get("data.source", "")
    if source and normalization != "half" and _plain(source) != _plain(usual):
        note(
            f"The recipe's normalisation, {normalization}, is kept for {source}. To measure that "
            "of this data, add --set model.normalization=data."
        )
    return values


def _options_for(model: str, options: Mapping[str, Any] | None, note: Note) -> dict[str, Any]:
    kept = dict(options or {})
    if is_factory(model) or is_object(model):
        kept = {}
    elif kept and not _builds(model, json.dumps(kept)):
        models.model_defaults(model)  # An unknown name is an error of its own.
        kept = {name: v for name, v in kept.items() if _builds(model, json.dumps({name: v}))}
    if lost := [f"{name} = {v}" for name, v in (options or {}).items() if name not in kept]:
        note(f"The recipe's model.options {', '.join(lost)} do not apply to {model}: left out.")
    return kept


@cache
def _builds(model: str, options: str) -> bool:
    own = models.model_defaults(model)
    size = own.size if own else (32, 32)
    try:
        models.create_model(models.ModelSpec(model, size=size, options=json.loads(options)), seed=0)
    except InputError:
        return False
    return True


def _plain(source: str) -> str:
    return re.sub(r"[^a-z0-9]", "", PurePath(source).stem.lower())
