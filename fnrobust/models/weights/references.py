"""Storing a frozen tensor once in a file, or once in a run if it comes from a published model."""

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
from ..published.hub import folder_of, is_hub, tensors_of
from .files import read_safetensors

FROZEN = "frozen.safetensors"
"""The file of a run that holds the frozen tensors from its published model, named by digest."""

_FORMAT = {"fnrobust.frozen": '{"format_version": 1}'}


@dataclass(frozen=True)
class References:
    """The tensors that a file leaves out, by name.

    Attributes:
        source: `hf:OWNER/NAME@COMMIT` or `hf:FOLDER`.
        borrowed: The digest of each one that is in the source, and in the run's `FROZEN`. It is
            found by that digest, since libraries rename tensors as they load them.
        repeated: For each one that equals another in the file, the name of that one.
    """

    source: str | None = None
    borrowed: dict[str, str] = field(default_factory=dict)
    repeated: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.borrowed or self.repeated)

    def taken_from_run(self, tensors: Weights, path: Path) -> tuple[Weights, "References"]:
        """The tensors of the file at `path` with those that its run holds, and what is left."""
        held: Weights = {}
        for folder in {run_folder(path), run_folder(path.resolve())} if self.borrowed else ():
            held = held or _held_in(folder)
        found = {name: held[each] for name, each in self.borrowed.items() if each in held}
        left = {name: each for name, each in self.borrowed.items() if each not in held}
        return {**tensors, **found}, replace(self, borrowed=left)

    def completed(self, tensors: Weights, file: object, source: str | None = None) -> Weights:
        """The tensors of `file` with those that it leaves out, from `source` if that has moved."""
        if not set(self.repeated.values()) <= tensors.keys() or (
            self.borrowed and not is_hub(self.source)
        ):
            raise InputError(f"The description in {file} is damaged: it refers to nothing.")
        tensors = {**tensors, **{name: tensors[same] for name, same in self.repeated.items()}}
        if not self.borrowed:
            return tensors
        source = source or str(self.source)
        lacks = (
            f"{file} does not hold its frozen weights, and no whole {FROZEN} of its run lies "
            f"beside it. They are also those of {source}."
        )
        advice = f" Put {FROZEN} back"
        if folder_of(source):
            advice += " or the original model, or name a copy of that with --model"
        try:
            published = _by_digest(tensors_of(source))
        except InputError as error:
            raise InputError(f"{lacks} {error}{advice}.") from error
        if changed := [name for name, each in self.borrowed.items() if each not in published]:
            raise InputError(
                f"{lacks} That model has changed since the run: it no longer has the values of "
                f"{changed[0].rpartition('/')[2]}.{advice}."
            )
        return {**tensors, **{name: published[each] for name, each in self.borrowed.items()}}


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
    """The names of a model's frozen parameters, and the published model that it began from.

    Attributes:
        held: The digests in the run's `FROZEN`, once `keep_in` has seen to that file.
    """

    names: Collection[str] = ()
    source: str | None = None
    held: Collection[str] | None = None

    def __contains__(self, path: str) -> bool:
        """Whether a name such as `ema/NAME` is that of a frozen parameter."""
        return path.rpartition("/")[2] in self.names

    def keep_in(self, folder: Path, tensors: Weights) -> None:
        """Write those of the tensors that come from the source, unless the run has them already.

        Only those are left out of its other files, so that a checkpoint which is taken from the
        run can still be completed from the source.
        """
        if self.held is not None or self.source is None or not self.names:
            return
        held = _held_in(folder)
        if not held and not _is_foreign(folder / FROZEN):
            with suppress(InputError):  # The other files then hold the tensors themselves.
                published = set(map(digest, tensors_of(self.source).values()))
                own = _by_digest({name: t for name, t in tensors.items() if name in self})
                held = {each: t for each, t in own.items() if each in published}
            if held:
                write_bytes(folder / FROZEN, save(held, _FORMAT))
        self.held = frozenset(held)

    def abridged(self, tensors: Weights) -> tuple[Weights, References]:
        """The tensors to store, and how to find the others. This goes by their values."""
        kept, borrowed, repeated = {}, {}, {}
        frozen = {id(t): t for name, t in tensors.items() if name in self}
        digests = {key: digest(t) for key, t in frozen.items()}
        first: dict[tuple[str, str], str] = {}
        for name, t in tensors.items():
            if name not in self:
                kept[name] = t
            elif digests[id(t)] in (self.held or ()):
                borrowed[name] = digests[id(t)]
            else:
                same = first.setdefault((name.rpartition("/")[2], digests[id(t)]), name)
                if same == name:
                    kept[name] = t
                else:
                    repeated[name] = same
        return kept, References(self.source if borrowed else None, borrowed, repeated)


def digest(t: Tensor) -> str:
    """The first 128 bits of the SHA-256 of a tensor's type, shape and values."""
    hashed = hashlib.sha256(f"{t.dtype}{tuple(t.shape)}".encode())
    hashed.update(t.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]


def _by_digest(tensors: Weights) -> Weights:
    distinct = {id(t): t for t in tensors.values()}
    return {digest(t): t for t in distinct.values()}


def _is_foreign(path: Path) -> bool:
    """Whether a file has the name of ours, but holds other weights, which must not be lost."""
    try:
        return not _FORMAT.keys() & read_safetensors(path)[1].keys()
    except (InputError, OSError):
        return False


def _held_in(folder: Path) -> Weights:
    """The tensors of a run's `FROZEN`, or none if that is missing or damaged."""
    try:
        tensors = read_safetensors(folder / FROZEN)[0]
    except (InputError, OSError):
        return {}
    return tensors if all(digest(t) == name for name, t in tensors.items()) else {}
