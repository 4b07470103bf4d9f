"""What a call of `train` or `sweep` asks for, checked before any work begins."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from torch import nn

from ...data.formats.objects import batch_size_of
from ...data.options import checked_read
from ...errors import InputError
from ...runs.experiment import described
from ...threats import split_threats
from ..building.shared import Shared
from ..loading.files import layers_of
from ..loading.keys import assignment, parse_values
from ..loading.merge import Layer
from ..sections.schema import Values

OPTION_OF_FLAG = {
    "data": "data.source",
    "read": "data.read",
    "model": "model.name",
    "pretrained": "model.pretrained",
    "weights": "model.weights",
    "attack": "attack.name",
    "norm": "threat.norm",
    "eps": "threat.eps",
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "seed": "train.seed",
    "compile": "execution.compile",
}
"""The options that have flags of their own."""

Overrides = Mapping[str, Any] | Iterable[str] | None

Resume = bool | Literal["if-exists"]


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The keywords of `train` and `sweep` that set options, as they were given."""

    data: Any
    read: Mapping[str, Any] | Sequence[str] | None
    model: str | nn.Module | None
    pretrained: bool
    weights: str | PathLike[str] | None
    attack: str | None
    norm: str | None
    eps: float | str | None
    threats: str | Sequence[str] | None
    epochs: int | None
    batch_size: int | None
    seed: int | None
    compile: bool | None
    set: Overrides

    def values(self) -> Values:
        """The options that they set. A Python object is there as a description."""
        given = {flag: getattr(self, flag) for flag in OPTION_OF_FLAG}
        given["pretrained"] = self.pretrained or None
        given["read"] = checked_read(self.read) or None
        for flag in ("model", "data"):
            if _is_python_object(given[flag]):
                given[flag] = described(given[flag])
        by_flag = parse_values({OPTION_OF_FLAG[k]: v for k, v in given.items() if v is not None})
        by_flag |= self._union()
        by_set: Values = {}
        for key, value in _pairs(self.set):
            by_set |= parse_values({key: value})
        for key, value in by_set.items():
            if by_flag.get(key, value) != value:
                raise InputError(
                    f"{key} is given twice: by its own flag, and by --set {key}={value}."
                )
        return by_flag | by_set

    def _union(self) -> Values:
        if self.threats is None:
            return {}
        if self.norm is not None or self.eps is not None:
            raise InputError(
                "--threats names the norms and their radii. Leave out --norm and --eps."
            )
        entries = split_threats(self.threats)
        if not all(isinstance(entry, tuple) and len(entry) == 2 for entry in entries):
            raise InputError('Training takes each threat model as text, such as "l2:0.5".')
        (norm, eps), *rest = entries
        others = [f"{name}:{radius}" for name, radius in rest]
        return parse_values({"threat.norm": norm, "threat.eps": eps, "threat.others": others})


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments that both commands have, checked.

    Attributes:
        recipe: The recipe's name or the file's path, as it was given.
        layers: Those of the recipe or the file.
        flags: The options that the other keywords set.
        shared: Holds the model and the data, if they are Python objects.
    """

    recipe: str | PathLike[str] | None
    layers: list[Layer]
    flags: Values
    shared: Shared
    out: str | None
    resume: Resume
    quiet: bool
    trust_code: bool


def make_request(
    recipe: str | PathLike[str] | None,
    flags: Flags,
    *,
    out: str | PathLike[str] | None,
    resume: bool,
    resume_if_exists: bool,
    quiet: bool,
    trust_code: bool,
) -> Request:
    if resume and resume_if_exists:
        raise InputError("Give either --resume or --resume-if-exists, not both.")
    if out is None and (resume or resume_if_exists):
        raise InputError("There is nothing to resume without --out, which names the run's folder.")
    module = flags.model if isinstance(flags.model, nn.Module) else None
    if module is None and _is_python_object(flags.model):
        raise InputError(f"model must be a name or an nn.Module, not {type(flags.model).__name__}.")
    images = flags.data if _is_python_object(flags.data) else None
    values, layers = flags.values(), layers_of(recipe)
    chosen = set(values).union(*(layer.values for layer in layers))
    if "train.batch_size" not in chosen and not resume and batch_size_of(images):
        values["train.batch_size"] = batch_size_of(images)  # That of the user's DataLoader.
    return Request(
        recipe=recipe,
        layers=layers,
        flags=values,
        shared=Shared(module, images, names_model="model.name" in chosen),
        out=None if out is None else str(out),
        resume="if-exists" if resume_if_exists else resume,
        quiet=quiet,
        trust_code=trust_code,
    )


def _is_python_object(value: Any) -> bool:
    return value is not None and not isinstance(value, (str, PathLike))


def _pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return overrides.items()
    texts = [overrides] if isinstance(overrides, str) else overrides or ()
    return map(assignment, texts)
