"""Reading safetensors files, and the header that marks one as a checkpoint of fnrobust."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...errors import InputError
from ...migrate.checkpoint import upgrade_checkpoint
from ...tree.types import Weights

CHECKPOINT_KEY = "fnrobust.checkpoint"
"""The entry of a safetensors header that holds a checkpoint's description, as JSON."""

EMA_PREFIX = "ema/"
"""What the names of a checkpoint's averaged weights begin with."""


def is_safetensors(path: Path) -> bool:
    """Whether a file begins as the format does: a length of 8 bytes, then a JSON object."""
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def is_checkpoint(path: Path) -> bool:
    """Whether a file is a checkpoint of fnrobust. A missing or truncated file is an error."""
    if not is_safetensors(path):
        return False
    with _opened(path) as file:
        return CHECKPOINT_KEY in (file.metadata() or {})


def read_safetensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """The tensors of a file, and the metadata in its header."""
    with _opened(path) as file:
        # Copies, because the file may be replaced or deleted while they are in use.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


def read_description(file: object, metadata: Mapping[str, str]) -> dict[str, Any]:
    """A checkpoint's description, in today's format. `file` names the checkpoint in messages."""
    try:
        description = dict(json.loads(metadata[CHECKPOINT_KEY]))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The description in {file} is damaged ({error}).") from error
    return upgrade_checkpoint(description, file)


def split_ema(tensors: Weights) -> tuple[Weights, Weights | None]:
    """A checkpoint's live weights, and its averaged ones if it has any."""
    live, averaged = {}, {}
    for name, tensor in tensors.items():
        if name.startswith(EMA_PREFIX):
            averaged[name.removeprefix(EMA_PREFIX)] = tensor
        else:
            live[name] = tensor
    return live, averaged or None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}).") from error
