"""The model that a configuration describes, with its initial weights."""

from dataclasses import replace

from torch import nn

from .. import data, models
from .._support.errors import InputError
from ..models._loading import unwrap
from ..models._normalize import network_of
from ..runs._likeness import copy_of
from ..runs._remote import local_copy
from ._schema import Config, Model

_BUILDING = ("pretrained", "options", "blurpool", "split_bn", "bn_momentum", "bn_eps")
"""The options that shape a model as it is built."""


def given_model(config: Config, module: nn.Module, fresh: bool, notes: list[str]) -> nn.Module:
    """A module of the user's, or a copy where the configuration changes it."""
    section = config.model
    idle = [name for name in _BUILDING if getattr(section, name) != getattr(Model(), name)]
    if idle := idle + ["normalization"] * (section.normalization.lower() not in ("auto", "none")):
        raise InputError(
            f"model.{idle[0]} acts as a named model is built, so not on a module. Build that into "
            "the module, which must take images in [0, 1]."
        )
    if section.weights is not None or section.freeze:
        module = copy_of(module)
    if section.weights is not None and fresh:
        _load(module, section, notes)
    _freeze(module, section, notes)
    return module


def named_model(
    config: Config,
    splits: data.Splits,
    preprocess: data.Preprocess,
    own: models.ModelDefaults | None,
    fresh: bool,
    notes: list[str],
) -> tuple[models.ModelSpec, nn.Module]:
    section, augment, seed = config.model, config.augment, config.train.seed
    if section.split_bn and augment.splits < 2:
        raise InputError("model.split_bn needs augment.splits of 2 or more.")
    assert preprocess.size is not None
    spec = models.ModelSpec(
        section.name,
        len(splits.classes),
        preprocess.channels,
        preprocess.size,
        options=section.options,
        variable_size=bool(augment.size or augment.min_size),
        blurpool=section.blurpool,
        bn_splits=augment.splits if section.split_bn else 1,
        bn_momentum=section.bn_momentum,
        bn_eps=section.bn_eps,
    )
    module = models.create_model(spec, pretrained=section.pretrained and fresh, seed=seed)
    spec = replace(spec, classes=models.count_outputs(module, (spec.channels, *spec.size)))
    statistics = (own.mean, own.std) if own and own.mean and own.std else None
    if section.weights is not None and (fresh or section.normalization == "auto"):
        statistics = _load(module, section, notes) or statistics
    if section.normalization.lower() == "data":
        statistics = data.channel_stats(splits.train, preprocess)
    elif section.normalization.lower() != "auto":
        statistics = models.normalization(section.normalization)
    if statistics is not None:
        spec = replace(spec, mean=statistics[0], std=statistics[1])
        module = models.Normalized(network_of(module), spec.mean or (), spec.std or ())
    _freeze(module, section, notes)
    return spec, module


def _load(
    module: nn.Module, section: Model, notes: list[str]
) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Load what fits of `weights`, and return the normalisation that they come with."""
    with local_copy(str(section.weights)) as path:
        weights = models.read_weights(path)
    statistics = unwrap(weights, module)[1]
    notes.append(str(models.finetune_from(module, weights, new_head=section.new_head)))
    return statistics


def _freeze(module: nn.Module, section: Model, notes: list[str]) -> None:
    if section.freeze:
        notes.append(f"Frozen: {len(models.freeze(module, section.freeze))} tensors.")
