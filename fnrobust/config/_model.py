"""The model that a configuration describes, with its initial weights."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from .. import data, models
from ..errors import InputError
from ..models.lora import add_lora, merged
from ..models.normalize import Statistics, network_of
from ..models.published.hub import is_hub
from ..models.published.transformers import config_of
from ..models.statistics import frozen_norms, update_frozen_statistics
from ..models.weights.loading import unwrap
from ..models.weights.recognize import check_normalization
from ..plugins import is_factory
from ..runs.likeness import copy_of
from ..runs.storage.remote import local_copy
from ..training.objectives.table import is_unlabelled
from ..tree.types import Weights
from ..words import counted
from ._pretrained import Start, files_of, options_for, source_of
from ._schema import Config, Model

_BUILDING = ("pretrained", "options", "blurpool", "split_bn", "bn_momentum", "bn_eps")
"""The options that shape a model as it is built."""


def given_model(
    config: Config, start: Start, module: nn.Module, fresh: bool, notes: list[str]
) -> nn.Module:
    """A module of the user's, or a copy where the configuration changes it."""
    section = config.model
    idle = [name for name in _BUILDING if getattr(section, name) != getattr(Model(), name)]
    if section.normalization.lower() not in ("auto", "none"):
        idle.append("normalization")
    if idle:
        raise InputError(
            f"model.{idle[0]} acts as a named model is built, so not on a module. Build that into "
            "the module, which must take images in [0, 1]."
        )
    updates = section.frozen_statistics == "update" and frozen_norms(module)
    if section.weights is not None or section.lora or updates or _frozen_parts(config):
        module = copy_of(module)
    if section.weights is not None and fresh and not start.resumes:
        _load(module, section, start, notes)
    _adapt(module, config)
    _freeze(module, config, notes)
    return module


def named_model(
    config: Config,
    start: Start,
    splits: data.Splits,
    preprocess: data.Preprocess,
    own: models.ModelDefaults | None,
    fresh: bool,
    notes: list[str],
) -> tuple[models.ModelSpec, nn.Module]:
    section, augment = config.model, config.augment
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
    is_open = section.normalization.lower() == "auto"
    if is_open and start.checkpoint is None:
        with nullcontext() if section.weights is None else local_copy(section.weights) as path:
            check_normalization(section.name, own, path)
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
    )
    resumed = start.spec if start.resumes else None
    if from_hub:
        settings = resumed.config if resumed else config_of(start.name)
        spec = replace(spec, config=settings, files=files_of(start.name))
    # A checkpoint of the same model has all its weights, so the published ones may be gone.
    pretrained = start.spec is None and (from_hub or (section.pretrained and fresh))
    module = models.create_model(spec, pretrained=pretrained, seed=config.train.seed)
    spec = replace(
        spec,
        classes=models.count_outputs(module, (spec.channels, *spec.size)),
        lora=section.lora,
        lora_on=section.lora_on,
        source=resumed.source if resumed else source_of(section),
    )
    statistics = (own.mean, own.std) if own and own.mean and own.std else None
    if start.resumes:
        statistics = (
            (resumed.mean, resumed.std) if resumed and resumed.mean and resumed.std else None
        )
    elif section.weights is not None and (fresh or is_open):
        found = _load(module, section, start, notes)
        # One of our checkpoints that holds no normalisation was trained with none.
        statistics = found if found or start.checkpoint else statistics
    _adapt(module, config)
    if section.normalization.lower() == "data":
        statistics = data.channel_stats(splits.train, preprocess)
    elif not is_open:
        statistics = models.normalization(section.normalization)
    if statistics is not None:
        spec = replace(spec, mean=statistics[0], std=statistics[1])
        module = models.Normalized(network_of(module), spec.mean or (), spec.std or ())
    _freeze(module, config, notes)
    if start.resumes and start.checkpoint is not None:
        _fill_frozen(module, start.checkpoint.weights)
    return spec, module


def _load(module: nn.Module, section: Model, start: Start, notes: list[str]) -> Statistics | None:
    """Load what fits of `weights`, and return the normalisation that they come with."""
    if (saved := start.checkpoint) is not None:
        weights = saved.ema_weights if saved.ema_weights and saved.uses_ema() else saved.weights
        weights = merged(weights) if saved.has_adapters else weights
    else:
        with local_copy(str(section.weights)) as path:
            weights = models.read_weights(path)
    statistics = unwrap(weights, module)[1]
    notes.append(str(models.finetune_from(module, weights, new_head=section.new_head)))
    return statistics


def _fill_frozen(module: nn.Module, weights: Weights) -> None:
    """The state of a run shares the memory of the module's frozen tensors, if they are equal."""
    for name, p in module.named_parameters():
        if not p.requires_grad and name in weights and weights[name].shape == p.shape:
            with torch.no_grad():
                p.copy_(weights[name])


def _adapt(module: nn.Module, config: Config) -> None:
    section = config.model
    if section.lora and "features" in section.freeze:
        raise InputError("model.freeze=features would freeze LoRA's adapters too. Choose one.")
    if section.lora:
        add_lora(network_of(module), section.lora, section.lora_on, config.train.seed)


def _frozen_parts(config: Config) -> list[tuple[str, ...]]:
    """What to freeze, call by call. With no labels, the classifier cannot learn."""
    calls = [config.model.freeze] if config.model.freeze else []
    if is_unlabelled(config.objective.name):
        calls.append(("classifier",))
    return calls


def _freeze(module: nn.Module, config: Config, notes: list[str]) -> None:
    if calls := _frozen_parts(config):
        frozen = {name for parts in calls for name in models.freeze(module, parts)}
        notes.append(f"Frozen: {counted(len(frozen), 'tensor')}.")
    if config.model.frozen_statistics == "update" and frozen_norms(module):
        update_frozen_statistics(module)
