"""Which images a run trained and validated on, by their content.

The list stays in the run's folder, so that a published checkpoint does not give it away.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ...errors import InputError, check_format
from ...files import as_stored, write_bytes
from .folder import SEEN
from .remote import local_copy

FORMAT_VERSION = 1

_KEY = "fnrobust.seen"


class Seen(NamedTuple):
    """The `data.identities` of the images."""

    train: np.ndarray
    val: np.ndarray


def write_seen(folder: Path, data: Mapping[str, Any], seen: Seen) -> None:
    """Record a run's images. `data` is what its checkpoints have as `info["data"]`."""
    arrays = {name: np.unique(each.astype(np.uint64)) for name, each in seen._asdict().items()}
    header = {"format_version": FORMAT_VERSION, "data": _without_location(data)}
    write_bytes(folder / SEEN, save(arrays, {_KEY: json.dumps(header)}))


def beside(checkpoint: str, name: str) -> str:
    """The path or URL of a file in the run that a checkpoint lies in."""
    folder, slash, _ = checkpoint.rpartition("/")
    if folder.rpartition("/")[2] == "checkpoints":
        return folder.removesuffix("checkpoints") + name
    return folder + slash + name


def read_seen(checkpoint: str, data: Mapping[str, Any]) -> Seen | None:
    """The images of the run that a checkpoint lies in, if it has a whole record of them."""
    location = beside(checkpoint, SEEN)
    try:
        with local_copy(location) as path, safe_open(path, "np") as file:
            header = json.loads(file.metadata()[_KEY])
            check_format(location, header["format_version"], FORMAT_VERSION)
            seen = Seen(*(file.get_tensor(name).copy() for name in Seen._fields))
        return seen if header["data"] == _without_location(data) else None
    except (InputError, OSError, SafetensorError, ValueError, KeyError, TypeError):
        return None


def _without_location(data: Mapping[str, Any]) -> Any:
    """The facts that stay the same when the data moves, as JSON gives them back."""
    return as_stored({k: v for k, v in data.items() if k != "source"})
