"""The configuration that a run stored, and what it means for the command that resumes the run."""

from ...migrate.config import former_defaults_in, former_geometry_in, former_recipe_values_in
from ...runs.storage.folder import CONFIG
from ...runs.storage.remote import is_remote, joined, local_path, read_file, staging
from ..sections.schema import Values
from .files import read_layers
from .merge import Layer


def stored_layers(out: str) -> list[Layer]:
    """The configuration of the run in `out`, or nothing if there is none."""
    folders = [out, str(staging(out))] if is_remote(out) else [str(local_path(out))]
    for folder in folders:
        location = joined(folder, CONFIG)
        content = read_file(location)
        if content is None:
            continue
        layers = read_layers(content, location)
        if layers[-1].values.get("execution.cuda_graph") is True:
            del layers[-1].values["execution.cuda_graph"]  # This machine decides anew.
        return [layer._replace(stored_at=location) for layer in layers]
    return []


def defaults_at_start(stored: list[Layer], *, is_sibling: bool = False) -> Values:
    """What the options that a command leaves unset meant when the stored run began.

    Args:
        is_sibling: The stored run is another member of the same sweep, whose data may differ.
    """
    values = _values_of(stored)
    geometry = {} if is_sibling else former_geometry_in(values)
    return former_defaults_in(values) | geometry


def as_at_start(
    layers: list[Layer], stored: list[Layer], *, is_sibling: bool = False
) -> list[Layer]:
    """A command's layers, in which defaults, recipes and names mean what they did for the run."""
    if not stored:
        return layers
    values = _values_of(stored)
    result = [Layer(defaults_at_start(stored, is_sibling=is_sibling), is_default=True)]
    for layer in layers:
        given = dict(layer.values)
        if layer.is_recipe:
            given |= former_recipe_values_in(values)
        if _is_revision_of(values.get("model.name", ""), given.get("model.name")):
            given["model.name"] = values["model.name"]
        result.append(layer._replace(values=given))
    return result


def _values_of(layers: list[Layer]) -> Values:
    return {key: value for layer in layers for key, value in layer.values.items()}


def _is_revision_of(stored_name: str, name: str | None) -> bool:
    """A run stores a model of the Hub as `hf:OWNER/NAME@REVISION`, and stays at that revision."""
    return stored_name.startswith("hf:") and stored_name.startswith(f"{name}@")
