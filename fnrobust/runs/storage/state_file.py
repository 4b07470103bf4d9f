"""`state.safetensors`: all that is needed to resume, in one file that is replaced atomically."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, Field, TypeAdapter
from safetensors.torch import save

from ... import tree
from ...errors import InputError, check_format
from ...files import atomic
from ...models.weights.files import read_safetensors
from ...models.weights.references import Frozen, References, references_in
from ...training import State
from ...tree.types import Weights
from ...words import some_of
from ..history import History

STATE = "state.safetensors"
FORMAT_VERSION = 3
"""The first format knew the data by a sample, and the method and the model not at all. The third
adds references to frozen tensors, and a file with none is of the second."""

_KEY = "fnrobust.state"


class _Identity(BaseModel):
    exact: dict[str, Any]
    built: dict[str, Any]
    figures: dict[str, list[float]]
    hooks: dict[str, Any]
    options: dict[str, Any] | None
    epochs: int
    machine: list[str] = Field(min_length=1)
    logits: list[float]
    settings: list[dict[str, float]]


class _Row(BaseModel):
    epoch: int
    step: int
    score: float | None


class Saved(NamedTuple):
    """A state as it is stored. `identity` holds what must not change when the run resumes."""

    tensors: Weights
    history: History
    identity: dict[str, Any]
    version: int
    references: References

    def restored(self, like: State, reset_optimizer: bool) -> State:
        """The saved tensors, in the structure, layout and device of `like`."""

        def kept(tensors: Weights) -> Weights:
            fresh = ("optimizer",) if reset_optimizer else ()
            return {name: t for name, t in tensors.items() if name.split("/")[0] not in fresh}

        slots = kept(tree.named(like._replace(settings={})))
        tensors = kept(self.references.completed(self.tensors, f"The run's {STATE}"))
        shapes = [{(name, t.shape) for name, t in d.items()} for d in (slots, tensors)]
        if unmatched := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise InputError(
                "Cannot resume, because the saved state is that of another model, method or "
                f"precision. They differ in: {some_of(unmatched)}."
            )
        for name, slot in slots.items():
            slot.copy_(tensors[name])
        return like


def on_host(state: State, frozen: Frozen) -> State:
    """A copy that later steps will not overwrite. They leave frozen tensors as they are."""
    state, constants = state._replace(settings={}), dict[int, torch.Tensor]()

    def copied(name: str, t: torch.Tensor) -> torch.Tensor:
        if name not in frozen:
            return t.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if id(t) not in constants:
            constants[id(t)] = t.cpu().contiguous()
        return constants[id(t)]

    return tree.flatten(state)[1]([copied(*each) for each in tree.named(state).items()])


def write_state(
    path: Path, state: State, history: History, identity: dict[str, Any], frozen: Frozen
) -> None:
    tensors = tree.named(state)
    frozen.keep_in(path.parent, tensors)
    tensors, references = frozen.abridged(tensors)
    description = {"format_version": 2, "identity": identity, **asdict(history)}
    if references:
        description.update(format_version=FORMAT_VERSION, references=asdict(references))
    content = save(tensors, {_KEY: json.dumps(description)})
    with atomic(path) as partial:
        partial.write_bytes(content)


def read_state(path: Path) -> Saved:
    tensors, metadata = read_safetensors(path)
    try:
        description = json.loads(metadata[_KEY])
        check_format(path, version := description.pop("format_version"), FORMAT_VERSION)
        identity, references = dict(description.pop("identity")), references_in(description, path)
        history = TypeAdapter(History).validate_python(description)
        if version > 1:
            _Identity.model_validate(identity)
        TypeAdapter(list[_Row]).validate_python(history.rows)
        # Here, since the processes on other machines need not see the folder.
        tensors, references = references.taken_from_run(tensors, path)
        return Saved(tensors, history, identity, version, references)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not the state of a run, or is damaged.") from error
