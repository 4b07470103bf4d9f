"""Confirmed adversarial images: keeping them in memory or on disk, and in the journal."""

import heapq
import math
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ...files import writing
from ..engine.journal import Record

_MEMORY_BYTES = 2**28


class Find(NamedTuple):
    """A confirmed adversarial image.

    Attributes:
        run: The run of its stage that found it.
        prediction: The class that the model gives it, or −1 if its logits are not numbers.
        norm: The size of its perturbation.
        low: Its lowest pixel.
        high: Its highest pixel.
        loss: The goal's cross-entropy, or NaN if that is not known.
        image: A tensor, its place in a `Store`'s file, or None if it is not kept.
        survives: Whether it still breaks the example once rounded to 8 bits, if that is known.
    """

    run: int
    example: int
    prediction: int
    norm: float
    low: float
    high: float
    loss: float
    image: Tensor | int | None
    survives: bool | None = None


class Store:
    """Adversarial images of one shape: in memory at first, and then in a temporary file."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def put(self, image: Tensor) -> Tensor | int:
        """What to give `get` for this image: itself, or its place in the file."""
        self._bytes += image.nbytes
        if self._bytes <= _MEMORY_BYTES:
            return image
        with writing("adversarial images to a temporary file"):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            place = self._file.seek(0, 2)
            self._file.write(image.contiguous().numpy().data)
        return place

    def get(self, kept: Tensor | int) -> Tensor:
        if isinstance(kept, Tensor):
            return kept
        assert self._file is not None
        image = torch.empty(self._shape, dtype=torch.float32)
        self._file.seek(kept)
        self._file.readinto(image.numpy().data)  # type: ignore[attr-defined]
        return image

    def images(self, finds: Mapping[int, Find]) -> Mapping[int, Tensor]:
        """The kept images by example, in rising order."""
        kept: Any = {i: finds[i].image for i in sorted(finds) if finds[i].image is not None}
        return kept if self._file is None else _StoredImages(self, kept)


class _StoredImages(Mapping[int, Tensor]):
    """Images by example, which are read when they are asked for."""

    def __init__(self, store: Store, kept: dict[int, Tensor | int]) -> None:
        self._store = store
        self._kept = kept

    def __getitem__(self, example: int) -> Tensor:
        return self._store.get(self._kept[example])

    def __contains__(self, example: object) -> bool:
        return example in self._kept

    def __iter__(self) -> Iterator[int]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def __reduce__(self) -> tuple[Any, ...]:
        """A file cannot be pickled, so this becomes a dictionary."""
        return dict, (), None, None, iter(self.items())


class Finds(dict[int, Find]):
    """A stage's finds by example. Only the `keep` lowest example numbers keep their image."""

    def __init__(self, store: Store, keep: int | None) -> None:
        super().__init__()
        self._store = store
        self._keep = keep
        self._with_image: list[int] = []  # A heap of negated examples, so the highest is first.

    def add(self, find: Find) -> None:
        had_image = find.example in self and -find.example in self._with_image
        self[find.example] = find
        if not isinstance(find.image, Tensor):
            return
        if self._keep is not None and not had_image:
            heapq.heappush(self._with_image, -find.example)
            if len(self._with_image) > self._keep:
                highest = -heapq.heappop(self._with_image)
                self[highest] = self[highest]._replace(image=None)
        if self[find.example].image is not None:  # It may just have been the one to lose it.
            self[find.example] = find._replace(image=self._store.put(find.image))


def as_record(finds: Sequence[Find], store: Store) -> Record:
    """Finds as the journal stores them."""
    table = [(f.run, f.example, f.prediction, f.norm, f.low, f.high) for f in finds]
    record = {
        "finds": torch.tensor(table, dtype=torch.float64),
        "losses": torch.tensor([find.loss for find in finds], dtype=torch.float64),
    }
    if all(find.survives is not None for find in finds):
        record["survivors"] = torch.tensor([find.survives for find in finds], dtype=torch.bool)
    for find in finds:
        if find.image is not None:
            record[f"image {find.example}"] = store.get(find.image)
    return record


def from_record(record: Record) -> list[Find]:
    """The finds of a record, which may lack all but the table."""
    table = record["finds"].tolist()
    losses = record["losses"].tolist() if "losses" in record else [math.nan] * len(table)
    survivors = record["survivors"].tolist() if "survivors" in record else [None] * len(table)
    finds = []
    for row, loss, survives in zip(table, losses, survivors, strict=True):
        run, example, prediction = map(int, row[:3])
        norm, low, high = row[3:]
        image = record.get(f"image {example}")
        finds.append(Find(run, example, prediction, norm, low, high, loss, image, survives))
    return finds
