"""A model that is no checkpoint of fnrobust: a name, a factory, a module or a function."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from .. import data, models
from ..data.labels import composed, spelt_as
from ..data.source import read_lines
from ..data.transforms.preprocess import crop_options
from ..errors import InputError
from ..models.create import full_name
from ..models.door import OtherChannels, count_logits
from ..models.normalize import network_of
from ..models.published.hub import is_hub, pinned
from ..models.published.transformers import labels_of
from ..models.surgery import classifier_names
from ..models.weights.loading import fit_positions, statistics_in, unwrap
from ..models.weights.recognize import check_normalization, recognize
from ..plugins import is_factory
from ..runs.storage.remote import local_copy
from ..tree.types import Weights
from ..words import counted
from ._imagenet import with_imagenet_names
from ._subject import POSITION_OFFSET, Choice, Opened, copy_of, name_of


def foreign(
    choice: Choice,
    images: data.Preprocess,
    classes: Sequence[str] = (),
    *,
    untrained: bool = False,
    resize: bool = True,
    device: torch.device | None = None,
) -> Opened:
    """The model with its published weights, its own, or those of a file.

    Args:
        images: The data's own size and channels, for a model that has none.
        classes: Those of the data, to which a published model's labels are matched.
        untrained: Do without published weights.
        resize: False if the caller will take the images as they are.
        device: Where a function takes its images.
    """
    model, weights = choice.target or "" if choice.model is None else choice.model, None
    if isinstance(model, str) and model and is_hub(full_name(model)):
        model = pinned(full_name(model))
    origin = "as it was built"
    with nullcontext() if choice.weights is None else local_copy(choice.weights) as path:
        if path is not None:
            weights, origin = (
                models.read_weights(path, ema=choice.ema),
                f"weights of {choice.weights}",
            )
            if model == "" or (isinstance(model, str) and model.lower().startswith("dm_")):
                model, choice, origin = _recognized(model, weights, choice, origin)
        elif choice.ema:
            raise InputError("--ema chooses among the weights in a file, and none is given.")
        own = models.model_defaults(model) if isinstance(model, str) else None
        names = _names(choice)
        if is_hub(model) and weights is None and not untrained:
            labels = _labels(str(model), classes)
            names = names or labels
        if choice.normalization is None and not untrained:
            check_normalization(name_of(model), own, path)
    needs_size = resize and choice.size is None and not untrained
    if own is not None and own.crop_mode == "other" and needs_size:
        own.check_resizing()
    preprocess = _preprocess(own, images, choice.size)
    module: Callable[..., Any]
    if isinstance(model, str) and not is_factory(model):
        module, channels = _by_name(model, own, preprocess, weights, choice, untrained)
        if weights is None and not untrained:
            origin = "published weights"
    else:
        module, channels = _users_own(model, preprocess, weights, choice, device)
    preprocess = replace(preprocess, channels=channels)
    as_they_come = own is None and choice.size is None and preprocess == images
    return Opened(
        module=module,
        name=name_of(model),
        weights=origin,
        preprocess=None if as_they_come else preprocess,
        classes=names,
        borrowed=not isinstance(model, str) and weights is None,
    )


def _preprocess(
    own: models.ModelDefaults | None, images: data.Preprocess, size: tuple[int, int] | None
) -> data.Preprocess:
    if own is None:
        return replace(images, size=size or images.size)
    return data.Preprocess(
        size=size or (None if own.crop_mode == "none" else own.size),
        crop_fraction=own.crop_ratio,
        interpolation=own.interpolation,
        channels=own.channels,
        **crop_options(own.crop_mode, own.mean),
    )


def _by_name(
    name: str,
    own: models.ModelDefaults | None,
    preprocess: data.Preprocess,
    weights: Weights | None,
    choice: Choice,
    untrained: bool,
) -> tuple[nn.Module, int]:
    """An architecture with its weights, and the number of channels that these take."""
    statistics = (own.mean, own.std) if own else None
    if choice.normalization is not None:
        statistics = models.normalization(choice.normalization)
    spec = models.ModelSpec(
        name,
        own.classes if own and own.classes > 1 else 10,
        preprocess.channels,
        preprocess.size or (own.size if own else (32, 32)),
        *(statistics or (None, None)),
        options=choice.options,
        blurpool=any(key.endswith("blur_filter") for key in weights or ()),
    )
    module = models.create_model(spec, pretrained=weights is None and not untrained, seed=0)
    if weights is None:
        return module.eval(), spec.channels
    shaped = _shaped_for(spec, network_of(module), weights)
    is_open = choice.normalization is None and statistics_in(weights) is None
    if shaped.channels != spec.channels and spec.mean is not None and is_open:
        raise InputError(
            f"{choice.weights} takes {counted(shaped.channels, 'channel')}, so the usual "
            f"normalisation of {name} is not its own. Give that with --normalization, as MEAN/STD "
            "or none."
        )
    if shaped != spec:
        module = models.create_model(shaped, seed=0)
    return _filled(module, weights, choice).eval(), shaped.channels


def _shaped_for(spec: models.ModelSpec, network: nn.Module, weights: Weights) -> models.ModelSpec:
    """The spec, with the numbers of classes and of channels that the weights have."""
    plain = unwrap(weights, network)[0]
    counts = {len(plain[name]) for name in classifier_names(network) if name in plain}
    if len(counts) == 1:
        spec = replace(spec, classes=counts.pop())
    kernels = (name for name, t in network.named_parameters() if t.ndim == 4)
    first = plain.get(next(kernels, ""))
    if first is not None and first.ndim == 4 and {first.shape[1], spec.channels} == {1, 3}:
        spec = replace(spec, channels=first.shape[1])
    return spec


def _users_own(
    model: str | Callable[..., Any],
    preprocess: data.Preprocess,
    weights: Weights | None,
    choice: Choice,
    device: torch.device | None,
) -> tuple[Callable[..., Any], int]:
    """A factory's module, a module or a function, and the number of channels that it takes."""
    if isinstance(model, str):
        model = models.create_model(models.ModelSpec(model, options=choice.options), seed=0)
    elif choice.options:
        raise InputError("--option is for a model that is built by name, and this one is built.")
    elif weights is not None:
        model = copy_of(model)
    channels = _channels_taken(model, preprocess, device)
    statistics = models.normalization(choice.normalization or "none")
    if statistics is not None:
        if not isinstance(model, nn.Module):
            raise InputError("--normalization needs a module. Normalise inside the function.")
        fitted = models.ModelSpec(channels=channels, mean=statistics[0], std=statistics[1])
        where = next((p.device for p in model.parameters()), None)
        model = models.Normalized(model, fitted.mean or (), fitted.std or ())
        model.normalize.to(where)
    if weights is not None:
        assert isinstance(model, nn.Module)
        model = _filled(model, weights, choice)
    return model, channels


def _channels_taken(
    model: Callable[..., Any], preprocess: data.Preprocess, device: torch.device | None
) -> int:
    """Those of the images, unless they are grey and the model takes only RGB, or the reverse."""
    if preprocess.size is None:
        return preprocess.channels
    shape = (preprocess.channels, *preprocess.size)
    try:
        if isinstance(model, nn.Module):
            models.count_outputs(model, shape)
        else:
            count_logits(model, torch.zeros(2, *shape, device=device))
    except OtherChannels as error:
        return error.channels
    except InputError:
        pass  # Whoever gives the model its images reports this.
    return preprocess.channels


def _recognized(
    named: Any, weights: Weights, choice: Choice, origin: str
) -> tuple[str, Choice, str]:
    """The architecture, the choice with what is assumed of it, and the origin that says so."""
    if (found := recognize(weights)) is None:
        if named:
            return named, choice, origin
        raise InputError(
            f"The architecture of {choice.weights} is not one that is recognised from its "
            "tensors. Name it with --model."
        )
    given = {
        **choice.options,
        "size": choice.size,
        "normalization": statistics_in(weights) or choice.normalization,
    }
    choice = replace(
        choice,
        options={**found.options, **choice.options},
        size=choice.size or (found.size, found.size),
        normalization=choice.normalization if given["normalization"] else found.normalization,
    )
    return named or found.name, choice, f"{origin}, {found.assumptions(given)}"


def _labels(name: str, classes: Sequence[str]) -> tuple[str, ...] | None:
    """A published classifier's labels. As many folders of other names are taken in their order."""
    if len(labels := spelt_as(labels_of(name), classes)) < 2:
        raise InputError(
            f"{name} is an encoder, and has no classifier. Train one with: fnrobust train --model "
            f"{shlex.quote(name)} --data FOLDER --set model.freeze=features"
        )
    labels = with_imagenet_names(labels, classes)
    return None if len(labels) == len(classes) and set(labels).isdisjoint(classes) else labels


def _filled(module: nn.Module, weights: Weights, choice: Choice) -> nn.Module:
    if choice.normalization is not None and unwrap(weights, network_of(module))[1] is not None:
        raise InputError(
            f"{choice.weights} has a normalisation of its own. Leave out --normalization."
        )
    if choice.size is not None:
        weights = fit_positions(weights, module, offset=POSITION_OFFSET)
    return models.load_weights(module, weights)


def _names(choice: Choice) -> tuple[str, ...] | None:
    if isinstance(choice.classes, (str, PathLike)):
        return tuple(read_lines(str(choice.classes)))
    return None if choice.classes is None else tuple(map(composed, choice.classes))
