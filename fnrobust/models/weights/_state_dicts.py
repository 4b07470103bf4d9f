"""Finding a model's state dictionary among all that a training script saved with `torch.save`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from ...errors import InputError
from ...tree.types import Weights
from ...words import some_of
from ._pickles import SAVE_WEIGHTS, Placeholder, unpickle

_LIVE_KEYS = ("model_state_dict", "model", "state_dict", "net")
_EMA_KEYS = ("state_dict_ema", "model_ema")
_AVERAGED = re.compile("(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_NOT_WEIGHTS = re.compile(
    "optim|sched|scaler|rng|random|loss|criterion|metric|callback|loop|hyper_?param|hparams"
)
_MAX_DEPTH = 3


def read_state_dict(path: Path, ema: bool | None) -> Weights | None:
    """The averaged or the live weights in a pickle. With None, the live ones if it has any."""
    content = unpickle(path)
    found = dict(_state_dicts(content, "", _MAX_DEPTH))
    if not (ema and found):
        _refuse_pickled_model(path, content, found)
    averaged = {key: weights for key, weights in found.items() if _AVERAGED.search(key)}
    live = {key: weights for key, weights in found.items() if key not in averaged}
    if ema or (ema is None and not live):
        return _choose(path, averaged, _EMA_KEYS)
    return _choose(path, live, _LIVE_KEYS)


def _state_dicts(content: object, where: str, depth: int) -> Iterator[tuple[str, Weights]]:
    """The dictionaries of tensors that may be a model's, with the keys that lead to them."""
    if not isinstance(content, Mapping) or depth == 0:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    # A flat file may have an epoch among its weights, and a nested one a score beside them.
    if tensors and (len(tensors) == len(content) or any("." in key for key in tensors)):
        yield where, tensors
    for key, value in named.items():
        if not _NOT_WEIGHTS.search(key.lower()):
            yield from _state_dicts(value, f"{where}/{key}".removeprefix("/"), depth - 1)


def _refuse_pickled_model(path: Path, content: object, found: dict[str, Weights]) -> None:
    """Refuse a file whose model is an object, since its other tensors are not the weights."""
    if any(key in found for key in _LIVE_KEYS):
        return
    entries = (
        [content.get(key) for key in _LIVE_KEYS] if isinstance(content, Mapping) else [content]
    )
    for entry in entries:
        if isinstance(entry, Placeholder) and (entry.is_module or not found):
            raise InputError(
                f"{path} holds its model as a pickled object, and loading that would run code. "
                f"{SAVE_WEIGHTS}"
            )


def _choose(path: Path, found: dict[str, Weights], usual_keys: tuple[str, ...]) -> Weights | None:
    """The dictionary under one of the usual keys, or else the only one."""
    for key in usual_keys:
        if key in found:
            return found[key]
    if len(found) > 1:
        raise InputError(
            f"{path} holds several dictionaries of weights: {some_of(list(found))}. Save the "
            "one that you want alone: torch.save(weights, FILE)."
        )
    return next(iter(found.values()), None)
