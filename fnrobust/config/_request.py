"""What a call of `train` or `sweep` asks for, and the folder that it gets."""

import itertools
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike, environ
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import nn

from ..attacks.union import split_threats
from ..data.formats.objects import batch_size_of
from ..data.options import checked_read
from ..errors import InputError
from ..parallel import World
from ..plugins import is_remembered
from ..runs.experiment import described, is_object
from ._build import Shared
from ._parts import factories_of
from ._schema import Config
from ._values import known_key
from .layers import Layer, Values, assignment, layers_of, parsed

KEYS = {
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

Settings = Mapping[str, Any] | Iterable[str] | None


class Request(NamedTuple):
    """The keywords that both commands have, checked.

    Attributes:
        given: The layers of the recipe or file.
        flags: The values of the other keywords, by the options' dotted names.
        shared: Holds the model and the data, if they are Python objects.
    """

    given: list[Layer]
    flags: Values
    shared: Shared
    out: str | None
    resume: bool | Literal["if-exists"]
    trust_code: bool


def request_of(keywords: Mapping[str, Any]) -> Request:
    out = None if keywords["out"] is None else str(keywords["out"])
    resume, if_exists = keywords["resume"], keywords["resume_if_exists"]
    if resume and if_exists:
        raise InputError("Give either --resume or --resume-if-exists, not both.")
    if out is None and (resume or if_exists):
        raise InputError("There is nothing to resume without --out, which names the run's folder.")
    if keywords["reset_optimizer"] and resume is not True:
        raise InputError("--reset-optimizer acts once, on a run that exists, so it needs --resume.")
    given = {flag: keywords[flag] for flag in KEYS} | {"pretrained": keywords["pretrained"] or None}
    given["read"] = checked_read(keywords["read"]) or None
    shared = Shared()
    if not isinstance(model := given["model"], (str, PathLike, type(None))):
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a name or an nn.Module, not {type(model).__name__}.")
        shared.model, given["model"] = model, described(model)
    if not isinstance(source := given["data"], (str, PathLike, type(None))):
        shared.images, given["data"] = source, described(source)
    flags = parsed({KEYS[flag]: value for flag, value in given.items() if value is not None})
    flags.update(_union(keywords))
    by_flag = dict(flags)
    for key, value in _settings(keywords["set"]):
        flags.update(parsed({key: value}))
        if by_flag.get(name := known_key(key), flags[name]) != flags[name]:
            raise InputError(f"{name} is given twice: by its own flag, and by --set {key}={value}.")
    layers = layers_of(keywords["recipe"])
    shared.names_model = any("model.name" in each for each in (flags, *(a.values for a in layers)))
    sized = any("train.batch_size" in layer.values for layer in layers) or resume
    if not sized and (size := batch_size_of(shared.images)):
        flags.setdefault("train.batch_size", size)
    mode: Any = "if-exists" if if_exists else resume
    return Request(layers, flags, shared, out, mode, keywords["trust_code"])


def _union(keywords: Mapping[str, Any]) -> Values:
    if keywords["threats"] is None:
        return {}
    if keywords["norm"] is not None or keywords["eps"] is not None:
        raise InputError("--threats names the norms and their radii. Leave out --norm and --eps.")
    entries = split_threats(keywords["threats"])
    if not all(isinstance(entry, tuple) and len(entry) == 2 for entry in entries):
        raise InputError('Training takes each threat model as text, such as "l2:0.5".')
    (norm, eps), others = entries[0], [f"{name}:{radius}" for name, radius in entries[1:]]
    return parsed({"threat.norm": norm, "threat.eps": eps, "threat.others": others})


def _settings(given: Settings) -> Iterable[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return given.items()
    return map(assignment, [given] if isinstance(given, str) else given or ())


@contextmanager
def folder_for(out: str | None, label: str, world: World) -> Iterator[str]:
    """`out`, or a new folder in runs/, which goes again if nothing is written to it."""
    made = []
    try:
        with world.together():
            if out is None and world.rank == 0:
                made += [] if Path("runs").exists() else [Path("runs")]
                made.insert(0, _new_folder(label))
                out = str(made[0])
        yield world.first(out or "")
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _new_folder(label: str) -> Path:
    """Make a folder that no other process has, named for the time and the label."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.]+', '-', label)}"
    for number in itertools.count():
        path = Path("runs", f"{name}-{number}" if number else name)
        try:
            path.parent.mkdir(exist_ok=True)
            if not path.exists():
                path.mkdir()
                break
        except OSError as error:
            if not path.exists():
                raise InputError(f"Cannot make {path}: {error.strerror}. Choose --out.") from error
    return path


def way_to_resume(command: str, configs: Iterable[Config], out: str, world: World) -> str:
    """A sentence with the command that continues what is in `out`."""
    words = ["fnrobust", command, "--resume", "--out", out]
    if world.size != int(environ.get("LOCAL_WORLD_SIZE", world.size)):
        return f"Start it again on every machine, with: {shlex.join(words[2:])}"
    words += ["--devices", str(world.size)] * (world.size > 1)
    for config in configs:
        if is_object(config.model.name) or is_object(config.data.source):
            return f"To continue, make the same call with resume=True and out={out!r}."
        trusted = all(is_remembered(*part) for part in factories_of(config).values())
        words += ["--trust-code"] * (not trusted and "--trust-code" not in words)
    return f"Continue with: {shlex.join(words)}"
