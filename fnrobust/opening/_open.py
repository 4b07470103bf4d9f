"""From a `ModelSource` to an `OpenedModel`."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import models
from ..data import Preprocess
from ..data.labels import spelt_as
from ..data.transforms.preprocess import crop_options
from ..errors import InputError
from ..models.normalize import Statistics, network_of
from ..models.origins import Origin, PythonModel, Shipped
from ..models.queried import Meter
from ..models.surgery import classifier_names
from ..models.weights.positions import fit_positions
from ..models.weights.wrappers import unwrap
from ..tree.types import Weights
from ..words import counted
from ._assumptions import recognition_in_words, usual_statistics
from ._checkpoint import open_checkpoint
from ._finetune import FineTuning, open_to_finetune
from ._imagenet import with_imagenet_names
from ._shipped import open_shipped
from ._types import ModelSource, OpenedModel, WeightsFile


def open_model(
    source: ModelSource,
    images: Preprocess,
    classes: Sequence[str] = (),
    *,
    device: torch.device | None = None,
    resize: bool = True,
    pretrained: bool = True,
    finetuning: FineTuning | None = None,
) -> OpenedModel:
    """Build the model and load its weights. The caller's own module is never changed.

    Args:
        images: The data's own size and channels, for a model that has none.
        classes: Those of the data. A published model's labels are spelt as they are.
        device: Where a function takes its images.
        resize: False if the caller will take the images as they are.
        pretrained: Load the origin's published weights, if the source has no others.
        finetuning: Make the model fit `images` and `classes`, and load only what then fits.
            Without it, the model is the one that its weights were made for, and all must fit.
    """
    if isinstance(source.origin, Shipped):
        if finetuning is not None or source.checkpoint is not None or not pretrained:
            raise source.origin.refusal()
        return open_shipped(source, source.origin, images)
    if finetuning is not None:
        return open_to_finetune(source, images, classes, finetuning, pretrained=pretrained)
    if source.checkpoint is not None:
        return open_checkpoint(source, source.checkpoint)
    origin = source.origin
    assert origin is not None
    is_published = pretrained and source.weights is None and not origin.is_users_own
    labels = _published_labels(origin, classes) if is_published else None
    statistics = usual_statistics(source, pretrained=pretrained)
    preprocess = _preprocess(source, images, must_resize=resize and pretrained)
    meter = Meter()
    if origin.is_users_own:
        module, spec, channels = _users_model(source, origin, preprocess, statistics, device, meter)
    else:
        module, spec = _named_model(source, origin, preprocess, statistics, is_published)
        channels = spec.channels
    if source.weights is not None:
        assert isinstance(module, nn.Module)
        module = _load(module, source.weights, source)
    preprocess = replace(preprocess, channels=channels)
    takes_any_images = source.defaults is None and source.size is None and preprocess == images
    return OpenedModel(
        module=module,
        preprocess=None if takes_any_images else preprocess,
        classes=source.classes or labels,
        origin=origin,
        weights=_weights_in_words(source, is_published),
        spec=spec,
        is_callers_own=source.python_model is not None and source.weights is None,
        meter=meter,
    )


def _published_labels(origin: Origin, classes: Sequence[str]) -> tuple[str, ...] | None:
    """A published classifier's labels, spelt as the data's classes are."""
    labels = origin.labels()
    if labels is None:
        return None
    if len(labels) < 2:
        raise InputError(
            f"{origin.name} is an encoder, and has no classifier. Train one with: fnrobust train "
            f"--model {shlex.quote(origin.name)} --data FOLDER --set model.freeze=features"
        )
    labels = with_imagenet_names(spelt_as(labels, classes), classes)
    if len(labels) == len(classes) and set(labels).isdisjoint(classes):
        return None  # As many classes, all of other names, are taken in their order.
    return labels


def _chosen_size(source: ModelSource) -> tuple[int, int] | None:
    if source.size is None and source.recognized is not None:
        return source.recognized.size, source.recognized.size
    return source.size


def _preprocess(source: ModelSource, images: Preprocess, *, must_resize: bool) -> Preprocess:
    """The origin's own preprocessing, or else that of the images, at any size that was chosen."""
    defaults, size = source.defaults, _chosen_size(source)
    if defaults is None:
        return replace(images, size=size or images.size)
    if size is None and defaults.crop_mode != "none":
        if must_resize:
            defaults.check_resizing()
        size = defaults.size
    return Preprocess(
        size=size,
        crop_fraction=defaults.crop_ratio,
        interpolation=defaults.interpolation,
        channels=defaults.channels,
        **crop_options(defaults.crop_mode, defaults.mean),
    )


def _named_model(
    source: ModelSource,
    origin: Origin,
    preprocess: Preprocess,
    statistics: Statistics | None,
    pretrained: bool,
) -> tuple[nn.Module, models.ModelSpec]:
    """An architecture, with the numbers of classes and channels that its weights have."""
    spec = models.ModelSpec(origin.name, channels=preprocess.channels, options=source.options)
    defaults, file = source.defaults, source.weights
    if defaults is not None:
        is_classifier = defaults.classes > 1
        spec = replace(spec, size=defaults.size, classes=defaults.classes if is_classifier else 10)
    spec = replace(spec, size=preprocess.size or spec.size).with_statistics(statistics)
    if file is None:
        return models.create_model(spec, pretrained=pretrained, seed=0).eval(), spec

    spec = replace(spec, blurpool=any(name.endswith("blur_filter") for name in file.tensors))
    module = models.create_model(spec, seed=0)
    fitted = _fit_spec(spec, network_of(module), file.tensors)
    is_assumed = statistics and source.normalization is None and not file.has_normalization
    if fitted.channels != spec.channels and is_assumed:
        raise InputError(
            f"{file.location} takes {counted(fitted.channels, 'channel')}, so the usual "
            f"normalisation of {origin.name} is not its own. Give that with --normalization, as "
            "MEAN/STD or none."
        )
    if fitted != spec:
        module = models.create_model(fitted, seed=0)
    return module.eval(), fitted


def _fit_spec(spec: models.ModelSpec, network: nn.Module, weights: Weights) -> models.ModelSpec:
    """The spec, with the classes of the saved classifier and the channels of the first kernel."""
    saved = unwrap(weights, network).weights
    counts = {len(saved[name]) for name in classifier_names(network) if name in saved}
    if len(counts) == 1:
        spec = replace(spec, classes=counts.pop())
    kernels = [name for name, p in network.named_parameters() if p.ndim == 4]
    first = saved.get(kernels[0]) if kernels else None
    if first is not None and first.ndim == 4 and {first.shape[1], spec.channels} == {1, 3}:
        spec = replace(spec, channels=first.shape[1])
    return spec


def _users_model(
    source: ModelSource,
    origin: Origin,
    preprocess: Preprocess,
    statistics: Statistics | None,
    device: torch.device | None,
    meter: Meter,
) -> tuple[Callable[..., Any], models.ModelSpec | None, int]:
    """A factory's module, a module or a function, with any spec and the channels that it takes."""
    model: Callable[..., Any]
    spec = None
    if not isinstance(origin, PythonModel):
        spec = models.ModelSpec(origin.name, options=source.options)
        model = models.create_model(spec, seed=0)
    elif source.options:
        raise InputError("--option is for a model that is built by name, and this one is built.")
    else:
        model = origin.model if source.weights is None else origin.copy()
    channels = _channels_taken(meter.around(model), preprocess, device)
    statistics = models.ModelSpec(channels=channels).with_statistics(statistics).statistics
    if statistics is not None:
        if not isinstance(model, nn.Module):
            raise InputError("--normalization needs a module. Normalise inside the function.")
        weights_device = next((p.device for p in model.parameters()), None)
        model = models.Normalized(model, *statistics)
        model.normalize.to(weights_device)
    return model, spec, channels


def _channels_taken(
    model: Callable[..., Any], preprocess: Preprocess, device: torch.device | None
) -> int:
    """Those of the images, unless they are grey and the model takes only RGB, or the reverse."""
    if preprocess.size is None:
        return preprocess.channels
    try:
        models.count_outputs(model, (preprocess.channels, *preprocess.size), device=device)
    except models.OtherChannels as error:
        return error.channels
    except InputError:
        pass  # Whoever gives the model its images reports this.
    return preprocess.channels


def _load(module: nn.Module, file: WeightsFile, source: ModelSource) -> nn.Module:
    weights = file.tensors
    if source.normalization is not None and unwrap(weights, network_of(module)).statistics:
        raise InputError(
            f"{file.location} has a normalisation of its own. Leave out --normalization."
        )
    if _chosen_size(source) is not None:
        weights = fit_positions(weights, module)
    return models.load_weights(module, weights)


def _weights_in_words(source: ModelSource, is_published: bool) -> str:
    if source.weights is None:
        return "published weights" if is_published else "as it was built"
    words = f"weights of {source.weights.location}"
    recognition = recognition_in_words(source, size_is_assumed=source.size is None)
    return f"{words}, {recognition}" if recognition else words
