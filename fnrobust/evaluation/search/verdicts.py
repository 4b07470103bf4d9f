"""Deciding whether an image fools the model, and keeping those that do."""

import heapq
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ...attacks import ThreatModel
from ...attacks.score import predictions
from ...files import writing
from ..engine.batching import Batching
from ..engine.votes import MOST_VOTES, Voter
from ..inputs.model import Logits, true_float32
from ..inputs.threats import confined

_MEMORY_BYTES = 2**28


class Find(NamedTuple):
    """A confirmed adversarial image, with the run that found it and its audit.

    Attributes:
        prediction: The class that the model gives it, or −1 if its logits are not numbers.
        image: A tensor, its place in a `Store`'s file, or None if it is not kept.
    """

    run: int
    example: int
    prediction: int
    norm: float
    low: float
    high: float
    image: Tensor | int | None


class Judge:
    """The model as it was given, in true float32. A randomised one gives its majority vote."""

    def __init__(self, model: Logits, randomised: bool, batching: Batching) -> None:
        self.model, self.randomised, self.batching = model, randomised, batching
        self._voter = Voter(model, batching)

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """A randomised model's are the shares of its votes."""
        with true_float32(x.device):
            if self.randomised:
                return self._voter.shares(x)
            return torch.cat([self.model(part).float() for part in self.batching.split(x)])

    @torch.no_grad()
    def _verdicts(self, z: Tensor, y: Tensor, votes: int) -> Tensor:
        if not self.randomised:
            return predictions(self.logits(z))
        with true_float32(z.device):
            return self._voter.verdicts(z, y, votes)

    def confirm(
        self,
        threat: ThreatModel,
        x: Tensor,
        y: Tensor,
        points: Tensor,
        runs: Tensor,
        rows: Tensor,
        votes: int = MOST_VOTES,
    ) -> tuple[list[Find], int]:
        """The points that are allowed and fool the model, and how many are not allowed.

        Args:
            runs: The run that proposed each point.
            rows: The example of each.
            votes: The most that a randomised model casts on a point.
        """
        z, sizes, allowed = confined(threat, x, points)
        predicted = self._verdicts(z, y, votes)
        columns = predicted, sizes, *z.flatten(1).aminmax(dim=1), allowed, predicted != y
        table = torch.stack([column.double() for column in columns], 1).cpu()
        good = table[:, 4:].bool().all(1)
        images = z[good.nonzero().flatten().to(z.device)].cpu()
        found = zip(runs[good].tolist(), rows[good].tolist(), table[good].tolist(), strict=True)
        finds = [
            Find(run, row, int(label), size, low, high, image.clone())
            for (run, row, (label, size, low, high, _, _)), image in zip(found, images, strict=True)
        ]
        return finds, int((table[:, 4] == 0).sum())


class Store:
    """Adversarial images of one shape: in memory at first, and then in a temporary file."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.held = shape, 0
        self.file: IO[bytes] | None = None

    def put(self, image: Tensor) -> Tensor | int:
        self.held += image.nbytes
        if self.held <= _MEMORY_BYTES:
            return image
        with writing("adversarial images to a temporary file"):
            if self.file is None:
                self.file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.file.close)
            place = self.file.seek(0, 2)
            self.file.write(image.contiguous().numpy().data)
        return place

    def get(self, kept: Tensor | int) -> Tensor:
        if isinstance(kept, Tensor):
            return kept
        assert self.file is not None
        image = torch.empty(self.shape, dtype=torch.float32)
        self.file.seek(kept)
        self.file.readinto(image.numpy().data)  # type: ignore[attr-defined]
        return image

    def images(self, finds: Mapping[int, Find]) -> Mapping[int, Tensor]:
        """The kept images by example, in rising order."""
        kept: Any = {i: finds[i].image for i in sorted(finds) if finds[i].image is not None}
        return kept if self.file is None else _Images(self, kept)


class _Images(Mapping[int, Tensor]):
    def __init__(self, store: Store, kept: dict[int, Tensor | int]) -> None:
        self.store, self.kept = store, kept

    def __getitem__(self, example: int) -> Tensor:
        return self.store.get(self.kept[example])

    def __contains__(self, example: object) -> bool:
        return example in self.kept

    def __iter__(self) -> Iterator[int]:
        return iter(self.kept)

    def __len__(self) -> int:
        return len(self.kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class Finds(dict[int, Find]):
    """The finds of one stage by example, with the images of the `keep` lowest (None for all)."""

    def __init__(self, store: Store, keep: int | None) -> None:
        super().__init__()
        self.store, self.keep = store, keep
        self._kept: list[int] = []  # A heap of negated examples.

    def add(self, find: Find) -> None:
        again = find.example in self and -find.example in self._kept
        self[find.example] = find
        if not isinstance(find.image, Tensor):
            return
        if self.keep is not None and not again:
            heapq.heappush(self._kept, -find.example)
            if len(self._kept) > self.keep:
                highest = -heapq.heappop(self._kept)
                self[highest] = self[highest]._replace(image=None)
        if self[find.example].image is not None:
            self[find.example] = find._replace(image=self.store.put(find.image))
