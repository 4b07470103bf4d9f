"""Reading tensors from files that anyone may have written. No code in a file is ever run."""

import json
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .._support.errors import InputError
from ..tree._types import Weights

CHECKPOINT_KEY = "fnrobust.checkpoint"
"""The entry of a safetensors header that holds a checkpoint's description, as JSON."""

EMA_PREFIX = "ema/"
"""What the names of a checkpoint's averaged weights begin with."""

_LIVE_KEYS = ("model_state_dict", "model", "state_dict", "net")
_EMA_KEYS = ("state_dict_ema", "model_ema")
_AVERAGED = re.compile("(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_NOT_WEIGHTS = re.compile("optim|sched|scaler|rng|random|loss|criterion|metric|callback|loop")

_NUMPY = ("multiarray._reconstruct", "multiarray.scalar")
_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_PLAIN_VALUES = {
    "argparse": ("Namespace",),
    "builtins": ("bool", "bytes", "float", "frozenset", "int", "range", "slice", "str", "tuple"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "dill._dill": ("_create_array", "_create_dtypemeta", "_load_type"),
    "fractions": ("Fraction",),
    "numpy": ("dtype", "ndarray"),
    "numpy.core": _NUMPY,
    "numpy._core": _NUMPY,
    "omegaconf": ("base.ContainerMetadata", "base.Metadata", "nodes.AnyNode"),
    "omegaconf.dictconfig": ("DictConfig",),
    "omegaconf.listconfig": ("ListConfig",),
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "torch.torch_version": ("TorchVersion",),
    "types": ("SimpleNamespace",),
    "typing": ("Any",),
    "uuid": ("UUID",),
}
_PLAIN_LISTS = ("builtins.list", "collections.deque")
_PLAIN_DICTIONARIES = (
    "builtins.dict",
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "yacs.config.CfgNode",
)
"""Training scripts save such data beside the weights. A stand-in takes the place of each."""


def read_weights(path: str | PathLike[str], *, ema: bool | None = None) -> Weights:
    """The tensors in a safetensors or `torch.save` file, with their names as they stand.

    A pickle may be a flat dictionary, or hold one under `model_state_dict`, `model`,
    `state_dict`, `net`, `state_dict_ema` or `model_ema`, or under any other key if there is only
    one. It is read with `weights_only=True`. Plain data beside the weights, such as NumPy values,
    paths and a `Namespace`, is passed over without being built. A checkpoint of fnrobust comes
    with the frozen tensors that it refers to, and with its adapters merged.

    Args:
        ema: Take the averaged weights, or the live ones. By default the live ones, unless the
            file has no others or is a checkpoint whose averaged weights did better.
    """
    path = Path(path)
    live: Weights | None
    averaged: Weights | None
    if is_safetensors(path):
        tensors, metadata = read_safetensors(path)
        saved = read_description(path, metadata) if CHECKPOINT_KEY in metadata else {}
        live, averaged = split_ema(_usable(tensors, saved, path))
        if ema is None and saved:
            ema = bool(saved.get("prefer_ema") and averaged)
    else:
        held = dict(_dictionaries(_unpickle(path), "", 3))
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
    from ._lora import merged
    from ._references import references_in  # It reads files of weights itself.

    tensors = references_in(saved, path).completed(tensors, path)
    spec = saved.get("spec")
    return merged(tensors) if isinstance(spec, dict) and spec.get("lora") else tensors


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
        with _plain_data_allowed():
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


class _Value:
    """Stands in for any plain value, and keeps nothing of it."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


# torch's unpickler fills only the real types, so these make one of those.
class _List:
    def __new__(cls, *arguments: object) -> Any:
        return []


class _Dictionary:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


@contextmanager
def _plain_data_allowed() -> Iterator[None]:
    values = [f"{module}.{name}" for module, names in _PLAIN_VALUES.items() for name in names]
    kinds = {_Value: values, _List: _PLAIN_LISTS, _Dictionary: _PLAIN_DICTIONARIES}
    stand_ins = [(kind, name) for kind, names in kinds.items() for name in names]
    # The caller may have allowed some of NumPy's own functions, which cannot take stand-ins.
    theirs = torch.serialization.get_safe_globals()
    kept = [each for each in theirs if "numpy" not in repr([each, getattr(each, "__module__", "")])]
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals([*kept, *stand_ins]):
            yield
    finally:
        torch.serialization.add_safe_globals(theirs)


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
