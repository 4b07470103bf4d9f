"""Reading tensors from files that anyone may have written. No code in a file is ever run."""

import argparse
import json
import pickle
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .._errors import InputError
from .._types import Weights

CHECKPOINT_KEY = "fnrobust.checkpoint"
"""The entry of a safetensors header that holds a checkpoint's description, as JSON."""

EMA_PREFIX = "ema/"
"""What the names of a checkpoint's averaged weights begin with."""

_LIVE_KEYS = ("model_state_dict", "model", "state_dict", "net")
_EMA_KEYS = ("state_dict_ema", "model_ema")


def read_weights(path: str | PathLike[str], *, ema: bool | None = None) -> Weights:
    """The tensors in a safetensors or `torch.save` file, with their names as they stand.

    A pickle may be a flat dictionary, or hold one under `model_state_dict`, `model`,
    `state_dict`, `net`, `state_dict_ema` or `model_ema`. It is read with `weights_only=True`.

    Args:
        ema: Take the averaged weights, or the live ones. By default the live ones, unless the
            file has no others or is a checkpoint whose averaged weights did better.
    """
    path = Path(path)
    live: Weights | None
    averaged: Weights | None
    if is_safetensors(path):
        tensors, metadata = read_safetensors(path)
        live, averaged = split_ema(tensors)
        if ema is None and CHECKPOINT_KEY in metadata:
            ema = bool(read_description(path, metadata).get("prefer_ema") and averaged)
    else:
        content = _unpickle(path)
        live, averaged = _find(content, _LIVE_KEYS) or _tensors(content), _find(content, _EMA_KEYS)
    found = averaged if ema or (ema is None and not live) else live
    if not found:
        kind = "" if ema is None else "averaged (EMA) " if ema else "live "
        raise InputError(f"{path} holds no dictionary of {kind}weights.")
    return found


def is_safetensors(path: Path) -> bool:
    """Whether a file begins as the format does: a length of 8 bytes, then a JSON object."""
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_safetensors(path: Path) -> tuple[Weights, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            # Copies, because the file may be replaced or deleted while they are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, file.metadata() or {}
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


def _unpickle(path: Path) -> object:
    try:
        # Training scripts save their arguments beside the weights. A namespace is inert data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can fail in almost any way.
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise InputError(
                f"{path} is a pickle that would run code ({wanted[1]}), so it was not loaded. "
                "Save the weights alone: torch.save(model.state_dict(), FILE)."
            ) from error
        raise InputError(
            f"{path} is truncated, damaged, or not a safetensors or torch.save file of weights."
        ) from error


def _find(content: object, keys: tuple[str, ...]) -> Weights | None:
    if not isinstance(content, Mapping):
        return None
    return next(filter(None, (_tensors(content.get(key)) for key in keys)), None)


def _tensors(content: object) -> Weights | None:
    if isinstance(content, Mapping) and all(
        isinstance(name, str) and isinstance(t, torch.Tensor) for name, t in content.items()
    ):
        return dict(content)
    return None
