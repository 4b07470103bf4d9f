"""Reading tensors from files that anyone may have written. No code in a file is ever run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...errors import InputError
from ...tree.types import Weights
from .pickles import SAVE_WEIGHTS, PassedOver, unpickle
from .programs import refuse_program

CHECKPOINT_KEY = "fnrobust.checkpoint"
"""The entry of a safetensors header that holds a checkpoint's description, as JSON."""

EMA_PREFIX = "ema/"
"""What the names of a checkpoint's averaged weights begin with."""

_LIVE_KEYS = ("model_state_dict", "model", "state_dict", "net")
_EMA_KEYS = ("state_dict_ema", "model_ema")
_AVERAGED = re.compile("(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_NOT_WEIGHTS = re.compile(
    "optim|sched|scaler|rng|random|loss|criterion|metric|callback|loop|hyper_?param|hparams"
)


def read_weights(path: str | PathLike[str], *, ema: bool | None = None) -> Weights:
    """The tensors in a safetensors or `torch.save` file, with their names as they stand.

    A pickle may be a flat dictionary, or hold one under `model_state_dict`, `model`,
    `state_dict`, `net`, `state_dict_ema` or `model_ema`, or under any other key if there is only
    one. It is read with `weights_only=True`. Objects beside the weights, such as a loss, a
    `partial` or NumPy values, are passed over without being built. A checkpoint of fnrobust comes
    with the frozen tensors that it refers to, and with its adapters merged.

    Args:
        ema: Take the averaged weights, or the live ones. By default the live ones, unless the
            file has no others or is a checkpoint whose averaged weights did better.
    """
    path = Path(path)
    live: Weights | None
    averaged: Weights | None
    refuse_program(path)
    if is_safetensors(path):
        tensors, metadata = read_safetensors(path)
        saved = read_description(path, metadata) if CHECKPOINT_KEY in metadata else {}
        live, averaged = split_ema(_usable(tensors, saved, path))
        if ema is None and saved:
            ema = bool(saved.get("prefer_ema") and averaged)
    else:
        content = unpickle(path)
        held = dict(_dictionaries(content, "", 3))
        if not (ema and held):
            _check_not_whole_model(path, content, held)
        averages = {key: each for key, each in held.items() if _AVERAGED.search(key)}
        others = {key: each for key, each in held.items() if key not in averages}
        live = None if ema else _chosen(path, others, _LIVE_KEYS)
        averaged = _chosen(path, averages, _EMA_KEYS) if ema or not live else None
    found = averaged if ema or (ema is None and not live) else live
    if not found:
        kind = "" if ema is None else "averaged (EMA) " if ema else "live "
        raise InputError(f"{path} holds no dictionary of {kind}weights.")
    return found


def read_foreign(path: Path) -> Weights:
    """`read_weights`, for a file that may not refer to others."""
    return read_safetensors(path)[0] if is_safetensors(path) else read_weights(path)


def _usable(tensors: Weights, saved: dict[str, Any], path: Path) -> Weights:
    from ..lora import merged
    from .references import references_in  # It reads files of weights itself.

    tensors, references = references_in(saved, path).taken_from_run(tensors, path)
    tensors = references.completed(tensors, path)
    described = saved.get("spec") or saved.get("info")
    return merged(tensors) if isinstance(described, dict) and described.get("lora") else tensors


def is_safetensors(path: Path) -> bool:
    """Whether a file begins as the format does: a length of 8 bytes, then a JSON object."""
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def is_checkpoint(path: Path) -> bool:
    """Whether a file is one of fnrobust's own checkpoints, by its header."""
    if not is_safetensors(path):
        return False
    with _opened(path) as file:
        return CHECKPOINT_KEY in (file.metadata() or {})


def read_safetensors(path: Path) -> tuple[Weights, dict[str, str]]:
    with _opened(path) as file:
        # Copies, because the file may be replaced or deleted while they are in use.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}).") from error


def read_description(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[CHECKPOINT_KEY]))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The description in {path} is damaged ({error}).") from error


def split_ema(tensors: Weights) -> tuple[Weights, Weights | None]:
    live = {n: t for n, t in tensors.items() if not n.startswith(EMA_PREFIX)}
    averaged = {n.removeprefix(EMA_PREFIX): t for n, t in tensors.items() if n not in live}
    return live, averaged or None


def _check_not_whole_model(path: Path, content: object, held: dict[str, Weights]) -> None:
    """Refuse a file whose model was passed over, since its other tensors are not the weights."""
    usual = [content.get(key) for key in _LIVE_KEYS] if isinstance(content, Mapping) else [content]
    objects = [each for each in usual if isinstance(each, PassedOver)]
    is_whole_model = any(each.is_module or not held for each in objects)
    if is_whole_model and held.keys().isdisjoint(_LIVE_KEYS):
        raise InputError(
            f"{path} holds its model as a pickled object, and loading that would run code. "
            f"{SAVE_WEIGHTS}"
        )


def _dictionaries(content: object, where: str, depth: int) -> Iterator[tuple[str, Weights]]:
    """The dictionaries of tensors that may be a model's, with the keys that lead to them."""
    if not isinstance(content, Mapping) or depth == 0:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, torch.Tensor)}
    # A flat file may have an epoch among its weights, and a nested one a score beside them.
    if tensors and (len(tensors) == len(content) or any("." in key for key in tensors)):
        yield where, tensors
    for key, value in named.items():
        if not _NOT_WEIGHTS.search(key.lower()):
            yield from _dictionaries(value, f"{where}/{key}".removeprefix("/"), depth - 1)


def _chosen(path: Path, held: dict[str, Weights], usual: tuple[str, ...]) -> Weights | None:
    if key := next((key for key in usual if key in held), None):
        return held[key]
    if len(held) > 1:
        raise InputError(
            f"{path} holds several dictionaries of weights: {', '.join(list(held)[:6])}. Save the "
            "one that you want alone: torch.save(weights, FILE)."
        )
    return next(iter(held.values()), None)
