"""The model that a configuration describes, with its initial weights."""

from dataclasses import replace

from torch import nn

from .. import data, models
from .._factories import is_factory
from .._support.errors import InputError
from ..models._hub import is_hub
from ..models._loading import unwrap
from ..models._lora import add_lora
from ..models._normalize import network_of
from ..models._transformers import config_of
from ..runs._likeness import copy_of
from ..runs._remote import local_copy
from ..training._table import is_unlabelled
from ._pretrained import options_for, source_of
from ._schema import Config, Model

_BUILDING = ("pretrained", "lora", "options", "blurpool", "split_bn", "bn_momentum", "bn_eps")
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
    if section.weights is not None or _frozen_parts(config):
        module = copy_of(module)
    if section.weights is not None and fresh:
        _load(module, section, notes)
    _freeze(module, config, notes)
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
    from_hub = is_hub(section.name)
    trained = from_hub or section.pretrained or section.weights or is_factory(section.name)
    if not trained and (section.lora or is_unlabelled(config.objective.name)):
        raise InputError(
            f"{'LoRA' if section.lora else config.objective.name.upper()} adapts a model that is "
            "already trained. Add --pretrained or --weights, or name an hf: model."
        )
    if section.lora and "features" in section.freeze:
        raise InputError("model.freeze=features would freeze LoRA's adapters too. Choose one.")
    spec = models.ModelSpec(
        section.name,
        len(splits.classes),
        preprocess.channels,
        preprocess.size,
        options=options_for(config, preprocess, own, notes),
        variable_size=bool(augment.size or augment.min_size),
        blurpool=section.blurpool,
        bn_splits=augment.splits if section.split_bn else 1,
        bn_momentum=section.bn_momentum,
        bn_eps=section.bn_eps,
        config=config_of(section.name) if from_hub else None,
    )
    pretrained = from_hub or (section.pretrained and fresh)
    module = models.create_model(spec, pretrained=pretrained, seed=seed)
    spec = replace(spec, lora=section.lora, source=source_of(section))
    spec = replace(spec, classes=models.count_outputs(module, (spec.channels, *spec.size)))
    statistics = (own.mean, own.std) if own and own.mean and own.std else None
    if section.weights is not None and (fresh or section.normalization == "auto"):
        statistics = _load(module, section, notes) or statistics
    if spec.lora:
        add_lora(module, spec.lora, spec.lora_on, seed)
    if section.normalization.lower() == "data":
        statistics = data.channel_stats(splits.train, preprocess)
    elif section.normalization.lower() != "auto":
        statistics = models.normalization(section.normalization)
    if statistics is not None:
        spec = replace(spec, mean=statistics[0], std=statistics[1])
        module = models.Normalized(network_of(module), spec.mean or (), spec.std or ())
    _freeze(module, config, notes)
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


def _frozen_parts(config: Config) -> list[tuple[str, ...]]:
    """What to freeze, call by call. With no labels, the classifier cannot learn."""
    head = ("classifier",) * is_unlabelled(config.objective.name)
    return [parts for parts in (config.model.freeze, head) if parts]


def _freeze(module: nn.Module, config: Config, notes: list[str]) -> None:
    if calls := _frozen_parts(config):
        frozen = {name for parts in calls for name in models.freeze(module, parts)}
        notes.append(f"Frozen: {len(frozen)} tensors.")
