"""Storing a frozen tensor once, or not at all if a published model holds the same values."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._support.errors import InputError, reading
from ..tree._types import Weights
from ._hub import folder_of, is_hub, tensors_of


@dataclass(frozen=True)
class References:
    """The tensors that a file leaves out, by name.

    Attributes:
        source: `hf:OWNER/NAME@COMMIT` or `hf:FOLDER`.
        borrowed: The digest of each one that is in the source. It is found there by that digest,
            since libraries rename tensors as they load them.
        repeated: For each one that equals another in the file, the name of that one.
    """

    source: str | None = None
    borrowed: dict[str, str] = field(default_factory=dict)
    repeated: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.borrowed or self.repeated)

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
        lacks = f"{file} does not hold its frozen weights, which are those of {source}."
        advice = " Put the original there, or name a copy of it with --model."
        try:
            published = {digest(t): t for t in tensors_of(source).values()}
        except InputError as error:
            raise InputError(f"{lacks} {error}{advice * bool(folder_of(source))}") from error
        if changed := [name for name, each in self.borrowed.items() if each not in published]:
            raise InputError(
                f"{lacks} That model has changed since the run: it no longer has the values of "
                f"{changed[0].rpartition('/')[2]}.{advice}"
            )
        return {**tensors, **{name: published[each] for name, each in self.borrowed.items()}}


def references_in(description: Mapping[str, Any], file: object) -> References:
    """Those in a file's description, which has them only if it leaves something out."""
    if "references" not in description:
        return References()
    from pydantic import TypeAdapter

    with reading(file, "a file whose references to frozen tensors are whole"):
        return TypeAdapter(References).validate_python(description["references"])


@dataclass(frozen=True)
class Frozen:
    """The names of a model's frozen parameters, and the digests of its source's tensors."""

    names: Collection[str] = ()
    source: str | None = None
    published: Collection[str] = ()

    @classmethod
    def of(cls, names: Collection[str], source: str | None) -> "Frozen":
        if not names or source is None:
            return cls(names)
        return cls(names, source, frozenset(map(digest, tensors_of(source).values())))

    def __contains__(self, path: str) -> bool:
        """Whether a name such as `ema/NAME` is that of a frozen parameter."""
        return path.rpartition("/")[2] in self.names

    def abridged(self, tensors: Weights) -> tuple[Weights, References]:
        """The tensors to store, and how to find the others. This goes by their values."""
        kept, borrowed, repeated = {}, {}, {}
        frozen = {id(t): t for name, t in tensors.items() if name in self}
        digests, first = {key: digest(t) for key, t in frozen.items()}, dict[tuple[str, str], str]()
        for name, t in tensors.items():
            if name not in self:
                kept[name] = t
            elif digests[id(t)] in self.published:
                borrowed[name] = digests[id(t)]
            elif (
                same := first.setdefault((name.rpartition("/")[2], digests[id(t)]), name)
            ) != name:
                repeated[name] = same
            else:
                kept[name] = t
        return kept, References(self.source if borrowed else None, borrowed, repeated)


def digest(t: Tensor) -> str:
    """The first 128 bits of the SHA-256 of a tensor's type, shape and values."""
    hashed = hashlib.sha256(f"{t.dtype}{tuple(t.shape)}".encode())
    hashed.update(t.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]
