"""Storing frozen tensors without repeating them.

A fine-tuned model's frozen tensors are the same in every checkpoint and state of its run. Those
that come from a published model are written once, to the run's frozen.safetensors, and the other
files refer to them by digest. Any other frozen tensor is written once in each file, though the
live and the averaged weights both have it.
"""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ...errors import InputError, reading
from ...files import write_bytes
from ...tree.types import Weights
from .files import read_safetensors
from .hub import Repository

FROZEN = "frozen.safetensors"
"""The file of a run that holds the frozen tensors from its published model, named by digest."""

_HEADER = {"fnrobust.frozen": '{"format_version": 1}'}


@dataclass(frozen=True)
class References:
    """The tensors that a file leaves out, by name.

    Attributes:
        source: The published model: `hf:OWNER/NAME@COMMIT` or `hf:FOLDER`.
        borrowed: The digest of each tensor that is in the source, and in the run's `FROZEN`. It is
            found by that digest, since libraries rename tensors as they load them.
        repeated: For each tensor that equals another in the file, the name of that one.
    """

    source: str | None = None
    borrowed: dict[str, str] = field(default_factory=dict)
    repeated: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.borrowed or self.repeated)

    def taken_from_run(self, tensors: Weights, path: Path) -> tuple[Weights, "References"]:
        """Add what the run's `FROZEN` holds to the tensors of the file at `path`.

        Returns:
            The tensors, and the references that are still to be `completed`.
        """
        if not self.borrowed:
            return tensors, self
        # The file may be a link into its run.
        stored = _read_frozen(run_folder(path)) or _read_frozen(run_folder(path.resolve()))
        found = {name: stored[key] for name, key in self.borrowed.items() if key in stored}
        missing = {name: key for name, key in self.borrowed.items() if key not in stored}
        return {**tensors, **found}, replace(self, borrowed=missing)

    def completed(self, tensors: Weights, file: object, source: str | None = None) -> Weights:
        """Add the repeated tensors of `file`, and read the borrowed ones from the published model.

        Args:
            source: Where that model is now, if it has moved.
        """
        damaged = InputError(f"The description in {file} is damaged: it refers to nothing.")
        if not set(self.repeated.values()) <= tensors.keys():
            raise damaged
        tensors = {**tensors, **{name: tensors[same] for name, same in self.repeated.items()}}
        if not self.borrowed:
            return tensors
        repository = Repository.parse(source or self.source or "")
        if repository is None:
            raise damaged
        return {**tensors, **self._read_from(repository, file)}

    def _read_from(self, repository: Repository, file: object) -> Weights:
        problem = (
            f"{file} does not hold its frozen weights, and no whole {FROZEN} of its run lies "
            f"beside it. They are also those of {repository}."
        )
        advice = f"Put {FROZEN} back"
        if repository.folder is not None:
            advice += " or the original model, or name a copy of that with --model"
        try:
            published = _by_digest(repository.tensors())
        except InputError as error:
            raise InputError(f"{problem} {error} {advice}.") from error
        for name, key in self.borrowed.items():
            if key not in published:
                raise InputError(
                    f"{problem} That model has changed since the run: it no longer has the values "
                    f"of {_parameter_name(name)}. {advice}."
                )
        return {name: published[key] for name, key in self.borrowed.items()}


def references_in(description: Mapping[str, Any], file: object) -> References:
    """Those in a file's description, which has them only if it leaves something out."""
    if "references" not in description:
        return References()
    from pydantic import TypeAdapter

    with reading(file, "a file whose references to frozen tensors are whole"):
        return TypeAdapter(References).validate_python(description["references"])


def run_folder(path: Path) -> Path:
    """The folder of the run that a state or a checkpoint lies in."""
    return path.parent.parent if path.parent.name == "checkpoints" else path.parent


@dataclass
class Frozen:
    """What a run needs to leave frozen tensors out of the files that it writes.

    Attributes:
        names: Those of the model's frozen parameters.
        source: The published model that the run began from, if any.
        stored: The digests in the run's `FROZEN`, or None before `keep_in` is called.
    """

    names: Collection[str] = ()
    source: str | None = None
    stored: Collection[str] | None = None

    def __contains__(self, name: str) -> bool:
        """Whether a name such as `ema/NAME` is that of a frozen parameter."""
        return _parameter_name(name) in self.names

    def keep_in(self, folder: Path, tensors: Weights) -> None:
        """Write the run's `FROZEN`, unless it is there already.

        It gets only tensors that the source has too, so that a checkpoint which is taken out of
        the run can still be completed.
        """
        repository = Repository.parse(self.source or "")
        if self.stored is not None or repository is None or not self.names:
            return
        stored = _read_frozen(folder)
        if not stored and not _holds_other_weights(folder / FROZEN):
            with suppress(InputError):  # The other files then hold the tensors themselves.
                published = {digest(t) for t in repository.tensors().values()}
                frozen = _by_digest({name: t for name, t in tensors.items() if name in self})
                stored = {key: t for key, t in frozen.items() if key in published}
            if stored:
                write_bytes(folder / FROZEN, save(stored, _HEADER))
        self.stored = frozenset(stored)

    def abridged(self, tensors: Weights) -> tuple[Weights, References]:
        """The tensors that a file must hold, and its references to the others."""
        kept, borrowed, repeated = {}, {}, {}
        distinct = {id(t): t for name, t in tensors.items() if name in self}
        digests = {identity: digest(t) for identity, t in distinct.items()}
        first_names: dict[tuple[str, str], str] = {}
        for name, tensor in tensors.items():
            if name not in self:
                kept[name] = tensor
                continue
            key = digests[id(tensor)]
            first_name = first_names.setdefault((_parameter_name(name), key), name)
            if key in (self.stored or ()):
                borrowed[name] = key
            elif first_name == name:
                kept[name] = tensor
            else:
                repeated[name] = first_name
        return kept, References(self.source if borrowed else None, borrowed, repeated)


def digest(tensor: Tensor) -> str:
    """The first 128 bits of the SHA-256 of a tensor's type, shape and values."""
    hashed = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    hashed.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]


def _parameter_name(name: str) -> str:
    """A stored tensor's name, without a prefix such as `ema/`."""
    return name.rpartition("/")[2]


def _by_digest(tensors: Weights) -> Weights:
    distinct = {id(t): t for t in tensors.values()}
    return {digest(t): t for t in distinct.values()}


def _holds_other_weights(path: Path) -> bool:
    """Whether a file has the name `FROZEN` but is not ours, and so must not be overwritten."""
    try:
        return not _HEADER.keys() & read_safetensors(path)[1].keys()
    except (InputError, OSError):
        return False


def _read_frozen(folder: Path) -> Weights:
    """The tensors of a run's `FROZEN`, or none if that is missing or damaged."""
    try:
        tensors = read_safetensors(folder / FROZEN)[0]
    except (InputError, OSError):
        return {}
    return tensors if all(digest(t) == key for key, t in tensors.items()) else {}
