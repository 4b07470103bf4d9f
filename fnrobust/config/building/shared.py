"""What a configuration cannot hold, or what the runs of a sweep should make only once."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ... import data
from ...data.splits import SAMPLE
from ...errors import InputError
from ...plugins import absolute, is_factory
from ...runs.experiment import is_object
from ..sections.schema import SECTIONS_WITH_CODE, Config, Values, selector_key
from .data import open_second, open_splits, opening_options

T = TypeVar("T")

_PATHS = ("data.source", "data.val", "data.second", "model.weights")


@dataclass
class Shared:
    """The inputs of one call of `train` or `sweep` that lie outside its configuration.

    Attributes:
        module: The user's model, if that is a Python object.
        images: The user's data, if that is a Python object.
        names_model: The user chose the model's name, even if that is the default.
    """

    module: nn.Module | None = None
    images: Any = None
    names_model: bool = False
    _cache: dict[str, Any] = field(default_factory=dict, repr=False)

    def cached(self, key: Any, make: Callable[[], T]) -> T:
        """What `make` returned when it was first called under an equal key."""
        text = json.dumps(key, default=str)
        if text not in self._cache:
            self._cache[text] = make()
        return self._cache[text]

    def module_for(self, config: Config) -> nn.Module | None:
        """The user's module, or None if the configuration names a model."""
        if not is_object(config.model.name):
            return None
        return _passed_again("model", config.model.name, self.module)

    def splits(self, config: Config) -> data.Splits:
        section, labelled = config.data, config.objective.reads_labels
        source = section.source
        if is_object(source):
            source = _passed_again("data", source, self.images)
        key = ["splits", _absolute_path(section.source), labelled, opening_options(section)]
        return self.cached(key, lambda: open_splits(source, section, labelled=labelled))

    def second_source(self, config: Config) -> data.Source | None:
        section = config.data
        if section.second is None:
            return None
        key = ["second", section.second, opening_options(section)]
        return self.cached(key, lambda: open_second(section))

    def fingerprint(self, config: Config, splits: data.Splits) -> str | None:
        """By this, `evaluate` knows the training images again. A Python object has none."""
        source = config.data.source
        if is_object(source):
            return None
        return self.cached(["fingerprint", source], lambda: data.fingerprint(splits.whole))


def _passed_again(keyword: str, description: str, given: T | None) -> T:
    if given is None:
        raise InputError(
            f"The {keyword} of this run was {description}, which a file cannot hold. Pass it "
            f"again, as in fnrobust.train({keyword}=...)."
        )
    return given


def absolute_locations(values: Values) -> Values:
    """The paths and factories among some values, as they read from any working directory."""
    found = {key: _absolute_path(values[key]) for key in _PATHS if key in values}
    for key in map(selector_key, SECTIONS_WITH_CODE):
        if is_factory(values.get(key)):
            found[key] = absolute(values[key])
    return found


def _absolute_path(location: str | None) -> str | None:
    """Names of data sets and URLs stay as they are."""
    if location is None or location == SAMPLE:
        return location
    path = Path(location).expanduser()
    return str(path.resolve()) if path.exists() else location
