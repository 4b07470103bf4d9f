"""`state.safetensors`: all that is needed to resume, in one file that is replaced atomically."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save

from .. import tree
from .._errors import InputError, check_format
from .._files import atomic
from .._types import Weights
from ..models._loading import _some
from ..models._weight_files import read_safetensors
from ..training import State
from ._history import History

STATE = "state.safetensors"
FORMAT_VERSION = 1

_KEY = "fnrobust.state"


class Saved(NamedTuple):
    """A state as it is stored. `identity` holds what must not change when the run resumes."""

    tensors: Weights
    history: History
    identity: dict[str, Any]

    def restored(self, like: State, identity: dict[str, Any]) -> State:
        """The saved tensors, in the structure, layout and device of `like`."""
        if different := [name for name, value in self.identity.items() if identity[name] != value]:
            raise InputError(f"Cannot resume, because these have changed: {', '.join(different)}.")
        slots = tree.named(like._replace(settings={}))
        shapes = [{(name, t.shape) for name, t in d.items()} for d in (slots, self.tensors)]
        if unmatched := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise InputError(
                "Cannot resume, because the saved state is that of another model, method or "
                f"precision. They differ in: {_some(unmatched)}."
            )
        for name, slot in slots.items():
            slot.copy_(self.tensors[name])
        return like


def on_host(state: State) -> State:
    """A copy that later steps will not overwrite, in the layout that the format needs."""
    return tree.map(
        lambda t: t.to("cpu", copy=True, memory_format=torch.contiguous_format),
        state._replace(settings={}),
    )


def write_state(path: Path, state: State, history: History, identity: dict[str, Any]) -> None:
    description = {"format_version": FORMAT_VERSION, "identity": identity, **asdict(history)}
    content = save(tree.named(state), {_KEY: json.dumps(description)})
    with atomic(path) as partial:
        partial.write_bytes(content)


def read_state(path: Path) -> Saved:
    tensors, metadata = read_safetensors(path)
    try:
        description = json.loads(metadata[_KEY])
        check_format(path, description.pop("format_version"), FORMAT_VERSION)
        identity = description.pop("identity")
        return Saved(tensors, History(**description), identity)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not the state of a run, or is damaged.") from error
