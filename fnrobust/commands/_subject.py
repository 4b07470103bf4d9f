"""What a call works on: a run, a checkpoint, an architecture with weights, or the user's object."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .. import data, models
from ..config.layers import assignment
from ..errors import InputError, choose, reading
from ..models.create import full_name
from ..models.published.hub import is_hub
from ..models.published.libraries import hub_hint
from ..models.weights.files import is_checkpoint
from ..models.weights.loading import fit_positions
from ..models.weights.programs import refuse_program
from ..plugins import is_factory
from ..runs import Checkpoint, Run, load_checkpoint
from ..runs.storage.checkpoint import is_whole
from ..runs.storage.folder import BEST, LAST, METRICS
from ..runs.storage.remote import is_remote, joined, local_copy, local_path, read_file

POSITION_OFFSET = 0.1  # As in Singh et al.'s evaluations at higher resolutions.
PROGRAM, DESCRIPTION = "model.pt2", "model.json"  # In the folder of an export.
MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".pt2", ".onnx")

Location = str | PathLike[str]
Subject = Run | Checkpoint | Location | Callable[..., Any]
"""A run, its folder, a checkpoint, a model's name, a module or a function."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What the caller says of the model. None is what is left open.

    Attributes:
        target: The subject, if it is a location or a name.
        given: The subject, if it is a run or a checkpoint in memory.
        model: The name of an architecture, or the user's module or function.
    """

    target: str | None
    given: Run | Checkpoint | None = None
    model: str | Callable[..., Any] | None = None
    weights: str | None = None
    checkpoint: str | None = None
    ema: bool | None = None
    classes: Location | Sequence[str] | None = None
    size: tuple[int, int] | None = None
    normalization: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    trust_code: bool = False


def choice_of(
    subject: Subject | None,
    *,
    model: str | Callable[..., Any] | None = None,
    weights: Location | None = None,
    size: int | Sequence[int] | None = None,
    option: Mapping[str, Any] | Sequence[str] | None = None,
    **others: Any,
) -> Choice:
    """Sort out the forms in which the keywords of a call may come."""
    target, given = None, subject if isinstance(subject, (Run, Checkpoint)) else None
    if isinstance(subject, Run):
        target = subject.out
    elif isinstance(subject, (str, PathLike)):
        target = os.fspath(subject)
    elif callable(subject):
        if model is not None:
            raise InputError("The subject is a model already. Leave out `model`.")
        model = subject
    elif subject is not None and given is None:
        raise InputError(
            "The subject must be a run, its folder, a checkpoint, a model's name, a module or a "
            f"function, but is a {type(subject).__name__}."
        )
    if not (model is None or isinstance(model, str) or callable(model)):
        raise InputError(f"model must be a name or a module, but is a {type(model).__name__}.")
    if not isinstance(option, Mapping):
        texts = [option] if isinstance(option, str) else option or ()
        pairs = (assignment(f"model.options.{text}") for text in texts)
        option = {key.removeprefix("model.options."): value for key, value in pairs}
    return Choice(
        target=target,
        given=given,
        model=model,
        weights=None if weights is None else os.fspath(weights),
        size=data.Preprocess(size=size).size,  # type: ignore[arg-type]
        options=dict(option),
        **others,
    )


@dataclass(frozen=True, kw_only=True)
class Opened:
    """A model that is ready to be called.

    Attributes:
        weights: Where they came from, in words.
        preprocess: None for a model that takes images as they come.
        classes: The names of its outputs, if they are known.
        info: What a checkpoint recorded.
        history: The rows of its run.
        borrowed: Whether `module` is the caller's own object, which must stay as it is.
    """

    module: Callable[..., Any]
    name: str
    weights: str
    preprocess: data.Preprocess | None
    classes: tuple[str, ...] | None
    info: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    borrowed: bool = False

    @property
    def normalization(self) -> str:
        if not isinstance(self.module, models.Normalized):
            own = is_factory(self.name) or self.name.startswith(_OBJECTS)
            return "none, or the model's own" if own else "none"
        statistics = self.module.normalize.mean, self.module.normalize.std
        return "/".join(",".join(f"{v:.6g}" for v in t.flatten().tolist()) for t in statistics)


_OBJECTS = ("the module ", "the function ")


def name_of(model: str | Callable[..., Any]) -> str:
    if isinstance(model, str):
        return model
    kind = _OBJECTS[not isinstance(model, nn.Module)]
    return kind + getattr(model, "__name__", type(model).__name__)


class Saved(NamedTuple):
    """A checkpoint of fnrobust. `folder` is that of its run, if the run was named."""

    checkpoint: Checkpoint
    folder: str | None = None

    def recorded(self, name: str) -> dict[str, Any]:
        """A table of the checkpoint's `info`, which may hold anything."""
        table = self.checkpoint.info.get(name)
        return dict(table) if isinstance(table, Mapping) else {}


def saved_checkpoint(choice: Choice) -> Saved | None:
    """The checkpoint of fnrobust that was chosen, or None for another model."""
    target, saved = choice.target, None
    if all(each is None for each in (target, choice.model, choice.given, choice.weights)):
        raise InputError("Name a run or a checkpoint, or give --model or --weights.")
    named = full_name(choice.model) if isinstance(choice.model, str) else None
    load = partial(load_checkpoint, source=named if is_hub(named) else None)
    if target is not None and choice.given is None and not is_remote(target):
        _refuse_export(local_path(target))
    if choice.given is not None or (target is not None and is_stored(target)):
        if choice.weights is not None:
            raise InputError(
                f"{target or 'A checkpoint'} has weights of its own. Give either it or --weights."
            )
        if isinstance(choice.given, Checkpoint):
            saved = Saved(choice.given)
        elif str(target).endswith(".safetensors") or local_path(str(target)).is_file():
            saved = Saved(load(str(target)))
        else:
            return Saved(load(_in_run(str(target), choice.checkpoint)), str(target))
    elif target is not None and choice.model is not None:
        raise InputError(f"There is no run or checkpoint at {target}.")
    elif choice.weights is not None:
        with local_copy(choice.weights) as path:
            refuse_program(path, choice.weights)
            if is_checkpoint(path):
                saved = Saved(load(choice.weights))
    if choice.checkpoint is not None:
        raise InputError("--checkpoint chooses within a run's folder, and none is given.")
    return saved


def _refuse_export(path: Path) -> None:
    """Name the format of a program, or of the one in a folder that `export` wrote."""
    is_export = os.path.isfile(path / DESCRIPTION) and not (path / LAST).exists()  # noqa: PTH113
    refuse_program(path / PROGRAM if is_export else path)


def _in_run(folder: str, which: str | None) -> str:
    name = choose("checkpoint", which or "best", {"best": BEST, "last": LAST})
    if not is_remote(folder):
        path = local_path(folder) / name
        if not path.is_file():
            raise InputError(f"{folder} is not a run that has finished an epoch: it has no {name}.")
        if not is_whole(path) and is_whole(last := path.with_name(LAST)):
            raise InputError(f"{path} is truncated or damaged. {last} is whole: name that instead.")
    return joined(folder, name)


def is_stored(target: str) -> bool:
    """Whether the target is a run or a checkpoint, and not the name of a model."""
    if is_hub(full_name(target)) and not (local_path(target) / LAST).exists():
        return False
    if is_remote(target) or (local_path(target).exists() and not target.lower().endswith(".py")):
        return True
    if is_factory(target):
        return False
    looks_like_path = "/" in target and not target.lower().startswith(("timm/", "torchvision/"))
    if looks_like_path or target.endswith(MODEL_SUFFIXES):
        hint = "" if local_path(target).parent.exists() else hub_hint(target)
        raise InputError(f"There is no run or checkpoint at {target}.{hint}")
    return False


def from_checkpoint(choice: Choice, saved: Saved) -> Opened:
    fixed = {
        "--classes": choice.classes,
        "--normalization": choice.normalization,
        "--option": choice.options,
    }
    if flag := next((flag for flag, value in fixed.items() if value), None):
        raise InputError(f"{flag} is for foreign weights. A checkpoint carries its own.")
    checkpoint, model = saved.checkpoint, choice.model
    if model is None and choice.weights is not None:
        model = choice.target
    if model is None and isinstance(choice.given, Run):
        model = choice.given.architecture
    spec, preprocess = checkpoint.spec, checkpoint.preprocess
    into = model if model is None or isinstance(model, str) else _copy_to_fill(model, checkpoint)
    module = checkpoint.module(ema=choice.ema, model=into, trust_code=choice.trust_code)
    if choice.size is not None:
        preprocess = replace(preprocess, size=choice.size)
        if spec and model is None and not is_hub(spec.name) and models.model_defaults(spec.name):
            resized = models.create_model(replace(spec, size=choice.size, lora=0), seed=0)
            weights = fit_positions(module.state_dict(), resized, offset=POSITION_OFFSET)
            module = models.load_weights(resized, weights).eval()
    kind, epoch = "EMA" if checkpoint.uses_ema(choice.ema) else "live", checkpoint.info.get("epoch")
    origin = checkpoint.location or "a checkpoint"
    return Opened(
        module=module,
        name=name_of(model if model is not None else spec.name if spec else module),
        weights=f"{kind} weights of {origin}" + ("" if epoch is None else f", epoch {epoch}"),
        preprocess=preprocess,
        classes=tuple(checkpoint.classes),
        info=dict(checkpoint.info),
        history=_history(saved.folder) if saved.folder else [],
    )


def copy_of(model: Callable[..., Any]) -> nn.Module:
    """A copy of the user's module, which may be changed."""
    if not isinstance(model, nn.Module):
        raise InputError("Weights cannot be loaded into a function. Give a module.")
    return models.to_module(model, dict(model.named_parameters()), dict(model.named_buffers()))


def _copy_to_fill(model: Callable[..., Any], checkpoint: Checkpoint) -> nn.Module:
    """The copy, behind a normalisation if the run put one in front of the module."""
    module, weights = copy_of(model), checkpoint.weights
    if "normalize.mean" in weights and "normalize.mean" not in dict(module.named_buffers()):
        statistics = (weights[f"normalize.{name}"].flatten().tolist() for name in ("mean", "std"))
        return models.Normalized(module, *statistics)
    return module


def _history(folder: str) -> list[dict[str, Any]]:
    log = joined(folder, METRICS)
    with reading(log, "a whole log (delete it, or mend it with train --resume)"):
        lines = (read_file(log) or b"").splitlines()
        rows = [json.loads(line) for line in lines if line.strip()]
        return [{**row, "epoch": int(row["epoch"])} for row in rows]
