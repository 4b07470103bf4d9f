"""`state.safetensors`: all that is needed to resume, in one file that is replaced atomically."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, TypeAdapter
from safetensors.torch import save
from torch import Tensor

from ... import tree
from ...errors import InputError, check_format
from ...files import write_bytes
from ...migrate.run_state import FORMAT_VERSION, upgrade_run_state
from ...models.weights.files import read_safetensors
from ...models.weights.references import Frozen, References, references_in
from ...probe import Outputs
from ...training import State
from ...tree.types import Weights
from ...words import some_of
from ..history import History
from .folder import STATE

_KEY = "fnrobust.state"


class Identity(BaseModel):
    """What must be the same when a run resumes. It holds for the whole run.

    The keys of `facts`, `samples`, `parts` and `method` are the words of the message that refuses
    a change.

    Attributes:
        options: The configuration, by dotted names. None for an experiment composed in Python.
        facts: The digests of the data and of users' files, the batch size and the seed.
        samples: The `data.fingerprint` of each source whose digest was not recorded.
        parts: The preprocessing, the augmentation and the like, for when there are no `options`.
        method: The outputs of the probes of the method and its hooks.
        machine: The kind of device, followed by all else that decides how the probes round.
        holds_statistics: Whether frozen batch norm keeps its running statistics.
    """

    options: dict[str, Any] | None
    epochs: int | None
    facts: dict[str, Any]
    samples: dict[str, str] = {}
    parts: dict[str, Any]
    method: Outputs
    machine: list[str]
    holds_statistics: bool


class Latest(BaseModel):
    """What must be the same when a run resumes, and is recorded anew with each save.

    Attributes:
        model: The outputs of the model's probe, with the saved weights.
        settings: Those of the first step and of the last one, each with the number of its `step`.
    """

    model: Outputs
    settings: list[dict[str, float]]


class _RequiredInRow(BaseModel):
    epoch: int
    step: int
    score: float | None


class SavedState(NamedTuple):
    """The content of the file. `references` say where to find the tensors that it leaves out."""

    tensors: Weights
    references: References
    history: History
    identity: Identity
    latest: Latest

    def restore_into(self, state: State, *, reset_optimizer: bool) -> None:
        """Copy the saved tensors into a new state, which so keeps its layout and its device."""

        def restored(tensors: Weights) -> Weights:
            if not reset_optimizer:
                return tensors
            return {name: t for name, t in tensors.items() if name.split("/")[0] != "optimizer"}

        targets = restored(tree.named(state._replace(settings={})))
        saved = restored(self.references.completed(self.tensors, f"The run's {STATE}"))
        unmatched = sorted({name for name, _ in _shapes(targets) ^ _shapes(saved)})
        if unmatched:
            raise InputError(
                "Cannot resume, because the saved state is that of another model, method or "
                f"precision. They differ in: {some_of(unmatched)}."
            )
        for name, target in targets.items():
            target.copy_(saved[name])


def _shapes(tensors: Weights) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in tensors.items()}


def copy_to_host(state: State, frozen: Frozen) -> State:
    """A copy that later steps will not overwrite. They never write to frozen tensors."""
    state = state._replace(settings={})
    frozen_on_host: dict[int, Tensor] = {}  # The live and the averaged weights share these.

    def copied(name: str, tensor: Tensor) -> Tensor:
        if name not in frozen:
            return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if id(tensor) not in frozen_on_host:
            frozen_on_host[id(tensor)] = tensor.cpu().contiguous()
        return frozen_on_host[id(tensor)]

    _, rebuild = tree.flatten(state)
    return rebuild([copied(name, tensor) for name, tensor in tree.named(state).items()])


def write_state(
    path: Path, state: State, history: History, identity: Identity, latest: Latest, frozen: Frozen
) -> None:
    tensors = tree.named(state)
    frozen.keep_in(path.parent, tensors)
    tensors, references = frozen.abridged(tensors)
    description = {
        "format_version": FORMAT_VERSION,
        "identity": identity.model_dump(),
        "latest": latest.model_dump(),
        "references": asdict(references),
        **asdict(history),
    }
    write_bytes(path, save(tensors, {_KEY: json.dumps(description)}))


def read_state(path: Path) -> SavedState:
    tensors, metadata = read_safetensors(path)
    try:
        description = json.loads(metadata[_KEY])
        check_format(path, description["format_version"], FORMAT_VERSION)
        description = upgrade_run_state(description)
        history = TypeAdapter(History).validate_python(description)
        TypeAdapter(list[_RequiredInRow]).validate_python(history.rows)
        identity = Identity.model_validate(description["identity"])
        latest = Latest.model_validate(description["latest"])
        # The frozen tensors are read now, since processes on other machines may not see the folder.
        tensors, references = references_in(description, path).taken_from_run(tensors, path)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not the state of a run, or is damaged.") from error
    return SavedState(tensors, references, history, identity, latest)
