"""The model that a command works on: a run, a checkpoint, or an architecture with weights."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from fnrobust import InputError, data, models
from fnrobust._errors import choose, reading
from fnrobust.data._source import read_lines
from fnrobust.models._factory import is_factory
from fnrobust.models._loading import fit_positions, unwrap
from fnrobust.models._surgery import classifier_names
from fnrobust.models._weight_files import CHECKPOINT_KEY, is_safetensors, read_safetensors
from fnrobust.runs import Checkpoint, load_checkpoint
from fnrobust.runs._folder import BEST, LAST, METRICS
from fnrobust.runs._remote import is_remote, joined, local_copy, local_path, read_file

_POSITION_OFFSET = 0.1  # As in Singh et al.'s evaluations at higher resolutions.


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What the command line says of the model. None is what it leaves open."""

    target: str | None
    model: str | None = None
    weights: str | None = None
    checkpoint: str | None = None
    ema: bool | None = None
    classes: Path | None = None
    size: int | None = None
    normalization: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model in inference mode.

    Attributes:
        weights: Where they came from, in words.
        preprocess: None for a model that takes images as they come.
        classes: The names of its outputs, if they are known.
        info: What a checkpoint recorded.
        history: The rows of its run.
    """

    module: nn.Module
    name: str
    weights: str
    preprocess: data.Preprocess | None
    classes: tuple[str, ...] | None
    info: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def normalization(self) -> str:
        if not isinstance(self.module, models.Normalized):
            return "none, or the model's own" if is_factory(self.name) else "none"
        statistics = self.module.normalize.mean, self.module.normalize.std
        return "/".join(",".join(f"{v:.6g}" for v in t.flatten().tolist()) for t in statistics)


def saved_checkpoint(choice: Choice) -> tuple[str, Checkpoint] | None:
    """The checkpoint of fnrobust that was chosen and its location, or None for another model."""
    target, location = choice.target, None
    if target is None and choice.model is None:
        raise InputError("Name a run or a checkpoint, or give --model.")
    if target is not None and is_stored(target):
        if choice.weights is not None:
            raise InputError(f"{target} has weights of its own. Give either it or --weights.")
        location = target
        if not (target.endswith(".safetensors") or local_path(target).is_file()):
            name = choose("checkpoint", choice.checkpoint or "best", {"best": BEST, "last": LAST})
            if not (is_remote(target) or (local_path(target) / name).is_file()):
                raise InputError(
                    f"{target} is not a run that has finished an epoch: it has no {name}."
                )
            location = joined(target, name)
    elif target is not None and choice.model is not None:
        raise InputError(f"There is no run or checkpoint at {target}.")
    elif choice.weights is not None:
        with local_copy(choice.weights) as path:
            if is_safetensors(path) and CHECKPOINT_KEY in read_safetensors(path)[1]:
                location = choice.weights
    if choice.checkpoint is not None and location in (None, target, choice.weights):
        raise InputError("--checkpoint chooses within a run's folder, and none is given.")
    return None if location is None else (location, load_checkpoint(location))


def is_stored(target: str) -> bool:
    """Whether the target is a run or a checkpoint, and not the name of a model."""
    if is_factory(target):
        return False
    looks_like_path = "/" in target and not target.lower().startswith(("timm/", "torchvision/"))
    if is_remote(target) or local_path(target).exists():
        return True
    if looks_like_path or target.endswith((".safetensors", ".pt", ".pth")):
        raise InputError(f"There is no run or checkpoint at {target}.")
    return False


def from_checkpoint(choice: Choice, location: str, checkpoint: Checkpoint) -> Subject:
    fixed = {
        "--classes": choice.classes,
        "--normalization": choice.normalization,
        "--option": choice.options,
    }
    if flag := next((flag for flag, value in fixed.items() if value), None):
        raise InputError(f"{flag} is for foreign weights. A checkpoint carries its own.")
    name = choice.model or (choice.target if location == choice.weights else None)
    preprocess = checkpoint.preprocess
    module = checkpoint.module(ema=choice.ema, model=name)
    if choice.size is not None:
        preprocess = replace(preprocess, size=(choice.size, choice.size))
        if (spec := checkpoint.spec) and not name and models.model_defaults(spec.name):
            resized = models.create_model(replace(spec, size=(choice.size, choice.size)))
            weights = fit_positions(module.state_dict(), resized, offset=_POSITION_OFFSET)
            module = models.load_weights(resized, weights).eval()
    kind, epoch = "EMA" if checkpoint.uses_ema(choice.ema) else "live", checkpoint.info.get("epoch")
    in_run = location not in (choice.target, choice.weights)
    log = joined(str(choice.target), METRICS)
    with reading(log, "a whole log (delete it, or mend it with train --resume)"):
        lines = (in_run and read_file(log)) or b""
        history = [json.loads(line) for line in lines.splitlines() if line.strip()]
    return Subject(
        module=module,
        name=name or (checkpoint.spec.name if checkpoint.spec else "a module"),
        weights=f"{kind} weights of {location}" + ("" if epoch is None else f", epoch {epoch}"),
        preprocess=preprocess,
        classes=tuple(checkpoint.classes),
        info=dict(checkpoint.info),
        history=history,
    )


def foreign(choice: Choice, images: data.Preprocess | None, *, untrained: bool = False) -> Subject:
    """A named model or a factory, with its published weights or those of a file.

    Args:
        images: The data's own size and channels, for a model that has none.
        untrained: Do without weights, if none are given.
    """
    name = choice.model or choice.target or ""
    own, weights = models.model_defaults(name), None
    if choice.weights is not None:
        with local_copy(choice.weights) as path:
            weights = models.read_weights(path, ema=choice.ema)
    elif choice.ema:
        raise InputError("--ema chooses among the weights in a file, and none is given.")
    names = tuple(read_lines(choice.classes)) if choice.classes else None
    preprocess = images or data.Preprocess(size=(32, 32))
    if own is not None:
        preprocess = data.Preprocess(
            size=own.size,
            crop_fraction=min(own.crop_ratio, 1.0),
            interpolation=own.interpolation,
            channels=own.channels,
        )
    if choice.size is not None:
        preprocess = replace(preprocess, size=(choice.size, choice.size))
    statistics = (own.mean, own.std) if own else (None, None)
    if choice.normalization is not None:
        statistics = models.normalization(choice.normalization) or (None, None)
    spec = models.ModelSpec(
        name,
        own.classes if own and own.classes > 1 else 10,
        preprocess.channels,
        preprocess.size or (32, 32),
        *statistics,
        options=choice.options,
        blurpool=any(key.endswith("blur_filter") for key in weights or ()) and not is_factory(name),
    )
    if weights is None:
        published = not (is_factory(name) or untrained)
        module = models.create_model(spec, pretrained=published)
        origin = "published weights" if published else "as it was built"
    else:
        module, origin = _with_weights(spec, weights, choice), f"weights of {choice.weights}"
    outputs = models.count_outputs(module, (spec.channels, *spec.size)) if images or own else None
    if names is not None and outputs not in (None, len(names)):
        raise InputError(
            f"{choice.classes} names {len(names)} classes, but the model has {outputs}."
        )
    taken = None if own is None and choice.size is None else preprocess
    return Subject(module=module.eval(), name=name, weights=origin, preprocess=taken, classes=names)


def _with_weights(spec: models.ModelSpec, weights: dict[str, Any], choice: Choice) -> nn.Module:
    module = models.create_model(spec)
    network = module.model if isinstance(module, models.Normalized) else module
    plain, statistics = unwrap(weights, network)
    if statistics is not None and choice.normalization is not None:
        raise InputError(
            f"{choice.weights} has a normalisation of its own. Leave out --normalization."
        )
    if not is_factory(spec.name):
        counts = {len(plain[name]) for name in classifier_names(network) if name in plain}
        if len(counts) == 1 and (classes := counts.pop()) != spec.classes:
            module = models.create_model(replace(spec, classes=classes))
    if choice.size is not None:
        weights = fit_positions(weights, module, offset=_POSITION_OFFSET)
    return models.load_weights(module, weights)
