"""The model that a configuration describes, with its initial weights, adapters and frozen parts."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import data, models
from ...data.labels import numerals, spelt_as
from ...errors import InputError
from ...models.lora import add_lora
from ...models.normalize import network_of, statistics_as_text
from ...models.origins import RESIZE, HuggingFace, Origin
from ...models.spec import SMALL_CNN
from ...models.statistics import frozen_norms, update_frozen_statistics
from ...opening import FineTuning, ModelSource, find_model, open_model
from ...plugins import is_factory
from ...runs import Checkpoint, load_checkpoint
from ...runs.storage.folder import LAST
from ...runs.storage.remote import is_remote, joined, local_path
from ...tree.types import Weights
from ...words import counted
from ..sections.model import Model
from ..sections.schema import Config

_BUILD_OPTIONS = ("pretrained", "options", "blurpool", "split_bn", "bn_momentum", "bn_eps")
"""The options that act as a named model is built."""


class InitialModel(NamedTuple):
    """The model that a run starts from.

    Attributes:
        spec: None for a module that the user passed.
        outputs: The number of its logits.
        is_trained: Whether it starts from published weights, or from those of a file.
        is_new: Whether its weights are known to be random, as those of a user's code are not.
        notes: Lines for the run's introduction.
    """

    module: nn.Module
    spec: models.ModelSpec | None
    outputs: int
    is_trained: bool
    is_new: bool
    notes: list[str]


def find_initial_model(
    config: Config, module: nn.Module | None, *, resumed: str | None, infer: bool
) -> ModelSource:
    """Where a run's model comes from.

    Args:
        module: The user's own, in place of `model.name`.
        resumed: The folder or URL of the run that is to be continued.
        infer: Let `model.weights` choose the architecture, if `model.name` is the default.
    """
    section = config.model
    infer = infer and section.name == SMALL_CNN and section.weights is not None
    normalization = None if section.normalization.lower() == "auto" else section.normalization
    model = section.name if module is None else module
    keywords: dict[str, Any] = {"option": section.options, "normalization": normalization}

    def find(**saved: Any) -> ModelSource:
        source = find_model(model=None if infer else model, fallback=SMALL_CNN, **saved, **keywords)
        if source.origin is None and source.checkpoint is not None:
            return _named_by_checkpoint(source.checkpoint, section.options, normalization)
        return source

    last = _last_checkpoint(resumed) if resumed else None
    if last is not None:
        return replace(find(subject=last), run_folder=resumed)
    try:
        return find(weights=section.weights)
    except InputError:
        if resumed is None or normalization is None:
            raise
        # A crash left no checkpoint. The run's state has its weights, so their file may be gone.
        return find_model(model=model, **keywords)


def implied_values(config: Config, source: ModelSource) -> dict[str, Any]:
    """The options of [model] that the source has settled, by their dotted names."""
    values: dict[str, Any] = {}
    location = config.model.weights
    if location is not None and not is_remote(location):  # A resumed run's file may be gone.
        values["model.weights"] = str(local_path(location).resolve())
    if source.origin is not None and source.python_model is None:
        values["model.name"] = source.origin.name
        values["model.options"] = source.options
    recognized, file = source.recognized, source.weights
    if recognized and recognized.normalization and file and not file.has_normalization:
        values["model.normalization"] = source.normalization or recognized.normalization
    return values


def with_own_labels(source: ModelSource, splits: data.Splits, *, labelled: bool) -> data.Splits:
    """The data, with its classes in the order of the model's classifier if that knows them all.

    With no labels to learn from, the classes are those of the classifier as it is.
    """
    assert source.origin is not None
    labels = spelt_as(source.origin.labels() or (), splits.classes)
    if not labelled:
        if source.checkpoint is not None:
            labels = tuple(source.checkpoint.classes)
        elif len(labels) < 2:
            labels = numerals(max(source.defaults.classes if source.defaults else 0, 2))
        train = replace(splits.train, classes=labels, named=labels != numerals(len(labels)))
        return splits._replace(train=train, classes=labels)
    if sorted(labels) != sorted(splits.classes) or not _has_published_head(source, labels):
        return splits
    train, val = data.match_classes(splits.train, labels), data.match_classes(splits.val, labels)
    return splits._replace(train=train, val=val, classes=labels)


def initial_model(
    config: Config,
    source: ModelSource,
    splits: data.Splits,
    preprocess: data.Preprocess,
    *,
    fresh: bool,
) -> InitialModel:
    """Open the model for this data, add its adapters, and freeze what is not to train.

    Args:
        fresh: Download published weights, which a run that resumes does not need.
    """
    section, origin = config.model, source.origin
    assert origin is not None and preprocess.size is not None
    _check_options(config, source, origin)
    source, notes = _with_resizing(config, source, preprocess)
    if section.normalization.lower() == "data":
        measured = data.channel_stats(splits.train, preprocess)
        source = replace(source, normalization=statistics_as_text(measured))
    finetuning = _finetuning(config, source)
    pretrained = origin.always_pretrained or (section.pretrained and fresh)
    opened = open_model(
        source, preprocess, splits.classes, pretrained=pretrained, finetuning=finetuning
    )
    module, spec = opened.module, opened.spec
    assert isinstance(module, nn.Module)
    if opened.weights:
        notes.append(opened.weights)

    # Each group of parts is frozen by itself, so that an exception in one does not undo another.
    frozen_parts = [section.freeze] if section.freeze else []
    if not config.objective.reads_labels:  # With no labels, the classifier cannot learn.
        frozen_parts.append(("classifier",))
    updates_statistics = section.frozen_statistics == "update"
    is_changed = section.lora or frozen_parts or (updates_statistics and frozen_norms(module))
    if opened.is_callers_own and is_changed:
        module = models.copy_module(module)
    if section.lora:
        add_lora(network_of(module), section.lora, section.lora_on, config.train.seed)
    if frozen_parts:
        frozen = {name for parts in frozen_parts for name in models.freeze(module, parts)}
        notes.append(f"Frozen: {counted(len(frozen), 'tensor')}.")
    if updates_statistics and frozen_norms(module):
        update_frozen_statistics(module)

    is_trained = bool(origin.always_pretrained or section.pretrained or section.weights)
    is_new = not (is_trained or origin.is_trained)
    if spec is None:
        outputs = models.count_outputs(module, (preprocess.channels, *preprocess.size))
        return InitialModel(module, None, outputs, is_trained, is_new, notes)
    spec = replace(spec, lora=section.lora, lora_on=section.lora_on)
    if finetuning.resumes and source.checkpoint is not None:
        _fill_frozen(module, source.checkpoint.weights)
    else:
        spec = replace(spec, source=_published_source(config, origin))
    return InitialModel(module, spec, spec.classes, is_trained, is_new, notes)


def _last_checkpoint(run: str) -> Checkpoint | None:
    try:
        return load_checkpoint(joined(run, LAST))
    except InputError:
        return None


def _named_by_checkpoint(
    checkpoint: Checkpoint, options: dict[str, Any], normalization: str | None
) -> ModelSource:
    """The source with the checkpoint's architecture. A stored name never makes code run."""
    name, spec = SMALL_CNN, checkpoint.spec
    if spec is not None and spec.name != SMALL_CNN and not is_factory(spec.name):
        name, options = spec.name, {**spec.options, **options}
    return find_model(checkpoint, model=name, option=options, normalization=normalization)


def _has_published_head(source: ModelSource, labels: tuple[str, ...]) -> bool:
    """Whether the classifier is the published one, or was when the resumed run began."""
    if source.checkpoint is not None and source.run_folder is not None:
        return tuple(source.checkpoint.classes) == labels
    return source.checkpoint is None and source.weights is None


def _check_options(config: Config, source: ModelSource, origin: Origin) -> None:
    section = config.model
    if section.lora and "features" in section.freeze:
        raise InputError("model.freeze=features would freeze LoRA's adapters too. Choose one.")
    if source.python_model is not None:
        unset = Model()
        idle = [name for name in _BUILD_OPTIONS if getattr(section, name) != getattr(unset, name)]
        if section.normalization.lower() not in ("auto", "none"):
            idle.append("normalization")
        if idle:
            raise InputError(
                f"model.{idle[0]} acts as a named model is built, so not on a module. Build that "
                "into the module, which must take images in [0, 1]."
            )
    if section.split_bn and config.augment.splits < 2:
        raise InputError("model.split_bn needs augment.splits of 2 or more.")
    is_trained = origin.is_trained or section.pretrained or section.weights
    if not is_trained and (section.lora or not config.objective.reads_labels):
        method = "LoRA" if section.lora else f"The objective {config.objective.name}"
        raise InputError(
            f"{method} adapts a model that is already trained. Add --pretrained or --weights, or "
            "name an hf: model."
        )


def _with_resizing(
    config: Config, source: ModelSource, preprocess: data.Preprocess
) -> tuple[ModelSource, list[str]]:
    """An `hf:` model resizes small images that were left at their own size. A note says so."""
    defaults, options = source.defaults, source.options
    if defaults is None or not isinstance(source.origin, HuggingFace):
        return source, []
    has_other_size = preprocess.size != defaults.size and defaults.crop_mode != "none"
    if config.data.size == "auto" and has_other_size:
        options = {RESIZE: defaults.size[0], **options}
    if not options.get(RESIZE):
        return source, []
    return replace(source, options=options), [
        f"The model resizes its input to {options[RESIZE]} pixels (model.options.{RESIZE}). "
        "The attack changes the images before that."
    ]


def _finetuning(config: Config, source: ModelSource) -> FineTuning:
    section, augment = config.model, config.augment
    layers = models.ModelSpec(
        variable_size=bool(augment.size or augment.min_size),
        blurpool=section.blurpool,
        bn_splits=augment.splits if section.split_bn else 1,
        bn_momentum=section.bn_momentum,
        bn_eps=section.bn_eps,
    )
    resumes = source.run_folder is not None
    return FineTuning(
        layers=layers, seed=config.train.seed, new_head=section.new_head, resumes=resumes
    )


def _published_source(config: Config, origin: Origin) -> str | None:
    """The published model that a run's frozen tensors come from, so that it stores them once."""
    section = config.model
    if origin.always_pretrained or (section.pretrained and (section.lora or section.freeze)):
        with suppress(InputError):  # Each of the run's files then holds the tensors itself.
            return origin.hub_weights()
    return None


def _fill_frozen(module: nn.Module, weights: Weights) -> None:
    """The state of a run shares the memory of the module's frozen tensors, if they are equal."""
    with torch.no_grad():
        for name, p in module.named_parameters():
            if not p.requires_grad and name in weights and weights[name].shape == p.shape:
                p.copy_(weights[name])
