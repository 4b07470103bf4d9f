"""From what a user names or passes to a `ModelSource`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ..data import Preprocess
from ..data.labels import nfc_text
from ..data.source import read_lines
from ..errors import InputError, choose, key_and_value
from ..models import read_weights
from ..models.origins import (
    Factory,
    HuggingFace,
    Origin,
    PythonModel,
    Shipped,
    Timm,
    hub_hint,
    parse_origin,
    program_at,
)
from ..models.weights.files import is_checkpoint
from ..models.weights.hub import CONFIG
from ..models.weights.programs import refuse_program
from ..runs import Checkpoint, Run, load_checkpoint
from ..runs.storage.checkpoint import is_whole, read_checkpoint
from ..runs.storage.folder import BEST, LAST
from ..runs.storage.remote import is_remote, joined, local_copy, local_path
from ..words import toml_or_text
from ._recognize import needs_recognition, recognize
from ._types import ModelSource, WeightsFile

Location = str | PathLike[str]
Subject = Run | Checkpoint | Location | Callable[..., Any]
"""A run, its folder, a checkpoint, a model's name, a module or a function."""

_MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".pt2", ".onnx")


def find_model(
    subject: Subject | None = None,
    *,
    model: str | Callable[..., Any] | None = None,
    weights: Location | None = None,
    checkpoint: str | None = None,
    ema: bool | None = None,
    classes: Location | Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    normalization: str | None = None,
    option: Mapping[str, Any] | Sequence[str] | None = None,
    trust_code: bool = False,
    fallback: str | None = None,
) -> ModelSource:
    """Find a model's origin and read its weights. The keywords are those of `fnrobust.evaluate`.

    Args:
        fallback: The name to take for `weights` whose architecture is not recognised.
    """
    if subject is None and model is None and weights is None:
        raise InputError("Name a run or a checkpoint, or give --model or --weights.")
    if not (model is None or isinstance(model, str) or callable(model)):
        raise InputError(f"model must be a name or a module, but is a {type(model).__name__}.")
    source = ModelSource(
        origin=None if model is None else _origin_of(model),
        ema=ema,
        classes=_class_names(classes),
        size=Preprocess(size=size).size,  # type: ignore[arg-type]
        normalization=normalization,
        options=_options(option),
        trust_code=trust_code,
    )
    if subject is not None:
        source = _with_subject(source, subject, checkpoint)
    if checkpoint is not None and source.run_folder is None:
        raise InputError("--checkpoint chooses within a run's folder, and none is given.")
    if weights is not None:
        source = _with_weights(source, os.fspath(weights), fallback)
    if ema and source.checkpoint is None and source.weights is None:
        raise InputError("--ema chooses among the weights in a file, and none is given.")
    return _pinned(source)


def name_of(model: str | Callable[..., Any]) -> str:
    """A model's name as it is, or words such as "the module Net" for an object."""
    return model if isinstance(model, str) else PythonModel.of(model).name


def is_model_path(path: Path) -> bool:
    """Whether a file or folder is a model's, and not a data set's, as far as that shows."""
    if (path / LAST).is_file() or (path / BEST).is_file() or program_at(path) is not None:
        return True
    is_pretrained = (path / CONFIG).is_file() and any(path.glob("*model*.*"))
    return is_pretrained or path.suffix.lower() in (*_MODEL_SUFFIXES, ".py")


def _origin_of(model: str | Callable[..., Any]) -> Origin:
    return parse_origin(model) if isinstance(model, str) else PythonModel.of(model)


def _with_subject(source: ModelSource, subject: Subject, which: str | None) -> ModelSource:
    if isinstance(subject, Checkpoint):
        return replace(source, checkpoint=subject)
    if isinstance(subject, Run):
        return _with_run(replace(source, subject=subject.out, run=subject), subject.out, which)
    if callable(subject):
        if source.origin is not None:
            raise InputError("The subject is a model already. Leave out `model`.")
        return replace(source, origin=PythonModel.of(subject))
    if not isinstance(subject, (str, PathLike)):
        raise InputError(
            "The subject must be a run, its folder, a checkpoint, a model's name, a module or a "
            f"function, but is a {type(subject).__name__}."
        )
    text = os.fspath(subject)
    source = replace(source, subject=text)
    origin = _named_origin(text)
    if origin is not None:
        if source.origin is not None:
            raise InputError(f"There is no run or checkpoint at {text}.")
        return replace(source, origin=origin)
    if text.endswith(".safetensors") or local_path(text).is_file():
        return replace(source, checkpoint=load_checkpoint(text, source=_moved_to(source)))
    return _with_run(source, text, which)


def _named_origin(subject: str) -> Origin | None:
    """The model that a subject names, or None if it is the place of a run or a checkpoint."""
    path = local_path(subject)
    if is_remote(subject) or os.path.exists(path / LAST):  # noqa: PTH110
        return None
    origin = parse_origin(subject)
    if isinstance(origin, (HuggingFace, Shipped)):
        return origin
    if os.path.exists(path) and not subject.lower().endswith(".py"):  # noqa: PTH110
        return None
    if isinstance(origin, Factory):
        return origin
    if (isinstance(origin, Timm) and origin.looks_like_path) or subject.endswith(_MODEL_SUFFIXES):
        hint = "" if path.parent.exists() else hub_hint(subject)
        raise InputError(f"There is no run or checkpoint at {subject}.{hint}")
    return origin


def _with_run(source: ModelSource, folder: str, which: str | None) -> ModelSource:
    name = choose("checkpoint", which or "best", {"best": BEST, "last": LAST})
    if not is_remote(folder):
        path, last = local_path(folder) / name, local_path(folder) / LAST
        if not path.is_file():
            raise InputError(f"{folder} is not a run that has finished an epoch: it has no {name}.")
        if not is_whole(path) and is_whole(last):
            raise InputError(f"{path} is truncated or damaged. {last} is whole: name that instead.")
    checkpoint = load_checkpoint(joined(folder, name), source=_moved_to(source))
    return replace(source, checkpoint=checkpoint, run_folder=folder)


def _with_weights(source: ModelSource, location: str, fallback: str | None) -> ModelSource:
    if source.checkpoint is not None:
        raise InputError(
            f"{source.subject or 'A checkpoint'} has weights of its own. "
            "Give either it or --weights."
        )
    with local_copy(location) as path:
        refuse_program(path, location)
        if is_checkpoint(path):
            return replace(source, checkpoint=read_checkpoint(path, location, _moved_to(source)))
        tensors = read_weights(path, ema=source.ema)
    source = replace(source, weights=WeightsFile(location, tensors))
    if source.origin is not None and not needs_recognition(source.origin.name):
        return source
    recognized = recognize(tensors)
    if recognized is not None:
        origin = source.origin or parse_origin(recognized.name)
        left_open = recognized.without(source.options)
        options = {**recognized.options, **source.options}
        return replace(source, origin=origin, recognized=left_open, options=options)
    if source.origin is not None:
        return source
    if fallback is None:
        raise InputError(
            f"The architecture of {location} is not one that is recognised from its tensors. "
            "Name it with --model."
        )
    return replace(source, origin=parse_origin(fallback))


def _moved_to(source: ModelSource) -> str | None:
    """An `hf:` model that is named beside a checkpoint is where its frozen tensors are now."""
    return source.origin.name if isinstance(source.origin, HuggingFace) else None


def _pinned(source: ModelSource) -> ModelSource:
    """Fix the origin's revision. An `hf:` model that is the checkpoint's own needs no files."""
    if source.origin is None:
        return source
    spec = source.checkpoint.spec if source.checkpoint else None
    stored = parse_origin(spec.name) if spec else None
    if spec is None or not isinstance(stored, HuggingFace):
        return replace(source, origin=source.origin.pinned())
    if stored.is_named_by(source.origin.name) or source.origin.pinned() == stored:
        return replace(source, origin=replace(stored, files=spec.files))
    return replace(source, origin=source.origin.pinned())


def _class_names(classes: Location | Sequence[str] | None) -> tuple[str, ...] | None:
    if isinstance(classes, (str, PathLike)):
        return tuple(read_lines(str(classes)))
    return None if classes is None else tuple(map(nfc_text, classes))


def _options(option: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """A table, or texts of the form KEY=VALUE. A value is TOML, or else plain text."""
    if isinstance(option, Mapping):
        return dict(option)
    options: dict[str, Any] = {}
    for text in [option] if isinstance(option, str) else option or ():
        key, value = key_and_value(text, "--option", "patch_size=4")
        options[key] = toml_or_text(value)
    return options
