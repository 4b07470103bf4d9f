"""A model that is no checkpoint of fnrobust: a name, a factory, a module or a function."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from torch import nn

from .. import data, models
from .._factories import is_factory
from .._support.errors import InputError
from ..data._labels import composed, spelt_as
from ..data._preprocess import crop_options
from ..data._source import read_lines
from ..models._create import full_name
from ..models._hub import is_hub, pinned
from ..models._loading import fit_positions, statistics_in, unwrap
from ..models._normalize import network_of
from ..models._recognize import recognize
from ..models._surgery import classifier_names
from ..models._transformers import labels_of
from ..runs._remote import local_copy
from ..tree._types import Weights
from ._subject import POSITION_OFFSET, Choice, Opened, copy_of, name_of


def foreign(
    choice: Choice, images: data.Preprocess, classes: Sequence[str] = (), *, untrained: bool = False
) -> Opened:
    """The model with its published weights, its own, or those of a file.

    Args:
        images: The data's own size and channels, for a model that has none.
        classes: Those of the data, to which a published model's labels are matched.
        untrained: Do without published weights.
    """
    model, weights = choice.target or "" if choice.model is None else choice.model, None
    if isinstance(model, str) and model and is_hub(full_name(model)):
        model = pinned(full_name(model))
    origin = "as it was built"
    if choice.weights is not None:
        with local_copy(choice.weights) as path:
            weights = models.read_weights(path, ema=choice.ema)
        origin = f"weights of {choice.weights}"
        if model == "" or (isinstance(model, str) and model.lower().startswith("dm_")):
            model, choice, origin = _recognized(model, weights, choice, origin)
    elif choice.ema:
        raise InputError("--ema chooses among the weights in a file, and none is given.")
    own = models.model_defaults(model) if isinstance(model, str) else None
    names = _names(choice)
    if is_hub(model) and weights is None and not untrained:
        labels = _labels(str(model), classes)
        names = names or labels
    preprocess = images
    if own is not None:
        preprocess = data.Preprocess(
            size=own.size,
            crop_fraction=min(own.crop_ratio, 1.0),
            interpolation=own.interpolation,
            channels=own.channels,
            **crop_options(own.crop_mode, own.mean),
        )
    if choice.size is not None:
        preprocess = replace(preprocess, size=choice.size)
    statistics = (own.mean, own.std) if own else (None, None)
    if choice.normalization is not None:
        statistics = models.normalization(choice.normalization) or (None, None)
    if isinstance(model, str):
        blurred = any(key.endswith("blur_filter") for key in weights or ())
        spec = models.ModelSpec(
            model,
            own.classes if own and own.classes > 1 else 10,
            preprocess.channels,
            preprocess.size or (32, 32),
            *statistics,
            options=choice.options,
            blurpool=blurred and not is_factory(model),
        )
        published = weights is None and not (is_factory(model) or untrained)
        built = models.create_model(spec, pretrained=published)
        built = built if weights is None else _filled(built, spec, weights, choice)
        module, origin = built.eval(), "published weights" if published else origin
    else:
        module = _of_object(model, statistics, weights, choice)
    return Opened(
        module=module,
        name=name_of(model),
        weights=origin,
        preprocess=None if own is None and choice.size is None else preprocess,
        classes=names,
        borrowed=not isinstance(model, str) and weights is None,
    )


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
    return None if len(labels) == len(classes) and set(labels).isdisjoint(classes) else labels


def _of_object(
    model: Callable[..., Any], statistics: tuple[Any, Any], weights: Weights | None, choice: Choice
) -> Any:
    if choice.options:
        raise InputError("--option is for a model that is built by name, and this one is built.")
    if weights is not None:
        model = copy_of(model)
    if statistics[0] is not None:
        if not isinstance(model, nn.Module):
            raise InputError("--normalization needs a module. Normalise inside the function.")
        device = next((p.device for p in model.parameters()), None)
        model = models.Normalized(model, *statistics)
        model.normalize.to(device)
    return model if weights is None else _filled(model, None, weights, choice)  # type: ignore[arg-type]


def _filled(
    module: nn.Module, spec: models.ModelSpec | None, weights: Weights, choice: Choice
) -> nn.Module:
    network = network_of(module)
    plain, statistics = unwrap(weights, network)
    if statistics is not None and choice.normalization is not None:
        raise InputError(
            f"{choice.weights} has a normalisation of its own. Leave out --normalization."
        )
    if spec is not None and not is_factory(spec.name):
        counts = {len(plain[name]) for name in classifier_names(network) if name in plain}
        if len(counts) == 1 and (classes := counts.pop()) != spec.classes:
            module = models.create_model(replace(spec, classes=classes))
    if choice.size is not None:
        weights = fit_positions(weights, module, offset=POSITION_OFFSET)
    return models.load_weights(module, weights)


def _names(choice: Choice) -> tuple[str, ...] | None:
    if isinstance(choice.classes, (str, PathLike)):
        return tuple(read_lines(str(choice.classes)))
    return None if choice.classes is None else tuple(map(composed, choice.classes))
