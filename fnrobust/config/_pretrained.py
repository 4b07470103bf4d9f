"""What a trained model brings to a configuration: its revision, architecture, labels and size."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import data, models
from .._factories import is_factory
from .._support.errors import InputError
from ..data._labels import numerals, spelt_as
from ..models._create import full_name
from ..models._hub import HUB, is_hub, pinned
from ..models._libraries import TORCHVISION, timm_repository
from ..models._loading import statistics_in
from ..models._recognize import recognize
from ..models._spec import SMALL_CNN
from ..models._transformers import RESIZE, labels_of
from ..runs import Checkpoint, load_checkpoint
from ..runs._checkpoint import is_whole
from ..runs._remote import local_copy
from ..training._table import is_unlabelled
from ._load import Values, updated
from ._schema import Config, Model


def identified(config: Config, notes: list[str], *, infer: bool) -> Config:
    """The configuration with its model's name as it is stored, or as `model.weights` implies it."""
    section = config.model
    if infer and section.name == SMALL_CNN and section.weights is not None:
        with local_copy(section.weights) as path:
            config = updated(config, _implied(path, section, notes))
    name = config.model.name
    if is_factory(name) or not is_hub(name := full_name(name)):
        return config
    return updated(config, {"model.name": pinned(name)})


def _implied(path: Path, section: Model, notes: list[str]) -> Values:
    if is_whole(path):
        spec = load_checkpoint(path).spec
        if spec is None or spec.name == SMALL_CNN or is_factory(spec.name):
            return {}  # A stored name never makes code run.
        return {"model.name": spec.name, "model.options": {**spec.options, **section.options}}
    if (found := recognize(weights := models.read_weights(path))) is None:
        return {}
    is_open = section.normalization.lower() == "auto" and statistics_in(weights) is None
    given = {**section.options, "size": True, "normalization": None if is_open else True}
    notes.append(f"The weights were {found.assumptions(given)}.")
    return {
        "model.name": found.name,
        "model.options": {**found.options, **section.options},
        "model.normalization": found.normalization if is_open else section.normalization,
    }


def with_own_labels(
    config: Config, splits: data.Splits, own: models.ModelDefaults | None
) -> data.Splits:
    """The data, with its classes in the order of the model's classifier if that knows them all.

    With no labels to learn from, the classes are those of the classifier as it is.
    """
    section = config.model
    labels = spelt_as(labels_of(section.name), splits.classes) if is_hub(section.name) else ()
    if is_unlabelled(config.objective.name):
        saved = _checkpoint(section.weights)
        count = max(own.classes, 2) if own else 2
        names = tuple(saved.classes) if saved else labels if labels[1:] else numerals(count)
        train = replace(splits.train, classes=names, named=names != numerals(len(names)))
        return splits._replace(train=train, classes=names)
    if section.weights is not None or sorted(labels) != sorted(splits.classes):
        return splits
    train, val = (data.match_classes(each, labels) for each in (splits.train, splits.val))
    return splits._replace(train=train, val=val, classes=labels)


def _checkpoint(location: str | None) -> Checkpoint | None:
    if location is None:
        return None
    with local_copy(location) as path:
        return load_checkpoint(path) if is_whole(path) else None


def options_for(
    config: Config, preprocess: data.Preprocess, own: models.ModelDefaults | None, notes: list[str]
) -> dict[str, Any]:
    """The model's options. One from the Hub resizes images that were left at their own size."""
    options = config.model.options
    if own is None or not is_hub(config.model.name):
        return options
    if config.data.size == "auto" and preprocess.size != own.size:
        options = {RESIZE: own.size[0], **options}
    if options.get(RESIZE):
        notes.append(
            f"The model resizes its input to {options[RESIZE]} pixels (model.options.{RESIZE}). "
            "The attack changes the images before that."
        )
    return options


def source_of(section: Model) -> str | None:
    """The published model in which a run's frozen tensors can be found again."""
    if is_hub(section.name):
        return section.name
    wanted = section.pretrained and (section.lora or section.freeze)
    if wanted and not (is_factory(section.name) or section.name.lower().startswith(TORCHVISION)):
        with suppress(InputError):  # The run's files then hold the tensors themselves.
            repository = timm_repository(section.name)
            return repository and pinned(HUB + repository, "model.safetensors")
    return None
