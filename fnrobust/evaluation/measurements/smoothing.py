"""Randomised smoothing (Cohen et al. 2019): proofs for any model, from its votes under noise.

The smoothed classifier answers what the model most often answers under Gaussian noise of deviation
σ. If the label gets more than the share Φ(R/σ) of all possible votes, that answer holds within the
L2 radius R. The radius and the label are known beforehand, so this is one question about a coin.
Votes are cast until they settle it either way, which for most images is soon.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random
from ...errors import InputError, check_range
from ...goals import MISCLASSIFICATION
from ...proofs import Deadline
from ...threats import ThreatModel, linf
from ...tree.types import Key
from ..engine.engine import Engine, Measurement
from ..engine.identity import PROBED_IMAGES, model_probe, settings_digest
from ._smoothing_model import classifier_for_votes

MOST_VOTES = 100_000

_ROUND = 128
"""The fewest votes between two looks at the count. Later rounds add an eighth of those so far."""


class Smoothed(NamedTuple):
    """What smoothing found, with an entry for each image.

    Attributes:
        predictions: The class with the most votes, or −1 if the commonest vote named no class.
        proved: Whether the smoothed classifier gives the label everywhere within the radius.
        votes: How many were cast.
    """

    predictions: Tensor
    proved: Tensor
    votes: Tensor


@dataclass(frozen=True, kw_only=True)
class Smoothing(Measurement[Smoothed]):
    """Prove the smoothed classifier robust, and not the model itself.

    Attributes:
        radius: Under L2.
        sigma: The deviation of the noise, which is not clipped.
        alpha: The most that the chance can be of proving an image that is not robust.
        most_votes: An image that so many votes do not settle is not proved.
        timeout: Nor is one that so many seconds do not settle.
    """

    radius: float
    sigma: float
    alpha: float = 0.001
    most_votes: int = MOST_VOTES
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_range("The radius", self.radius, at_least=0)
        check_range("sigma", self.sigma, above=0)
        check_range("alpha", self.alpha, above=0, below=1)
        check_range("The number of votes", self.most_votes, at_least=_ROUND)
        check_range("timeout", self.timeout, at_least=0)

    @property
    def needed_share(self) -> float:
        """The share of all possible votes that the label must exceed."""
        return NormalDist(0, self.sigma).cdf(self.radius)

    @property
    def out_of_reach(self) -> str | None:
        """Why no image can be proved, if none can."""
        if self.proves(self.most_votes, self.most_votes):
            return None
        return (
            f"With sigma {self.sigma:g}, even {self.most_votes:,} unanimous votes do not prove an "
            f"L2 radius of {self.radius:.3g}. It takes more votes or a larger sigma, which is "
            "usually between half the radius and all of it."
        )

    def proves(self, wins: int, votes: int) -> bool:
        """Whether so many wins for the label, out of so many votes, are a proof."""
        return wins / votes > self.needed_share and self._is_clear(wins, votes)

    def settles(self, wins: int, votes: int) -> bool:
        """Whether they are a proof, or leave no hope of one."""
        most_wins = wins + self.most_votes - votes
        return not self.proves(most_wins, self.most_votes) or self._is_clear(wins, votes)

    def _is_clear(self, wins: int, votes: int) -> bool:
        """Whether the votes rule out the needed share, and so all shares beyond it from their own.

        This compares their likelihood under Jeffreys's prior with that under the needed share. At
        the true share that ratio is a martingale, so the chance that it ever reaches 1/α is at
        most α, however often one looks (Ville's inequality).
        """
        losses, share = votes - wins, self.needed_share
        mixed = math.lgamma(wins + 0.5) + math.lgamma(losses + 0.5) - math.lgamma(votes + 1)
        needed = wins * math.log(share) + losses * math.log1p(-share)
        return mixed - math.log(math.pi) - needed >= -math.log(self.alpha)

    def run(self, engine: Engine) -> Smoothed:
        labels = MISCLASSIFICATION.labels(engine.examples.y, engine.examples.n)
        MISCLASSIFICATION.check_labels(labels, engine.model.classes)
        classify = engine.batching.locally(lambda: classifier_for_votes(engine, self.sigma))
        self._open_journal(engine)

        def count(image: Tensor, key: Key, numbers: range) -> Tensor:
            """The votes of these numbers for each class, after those for none."""
            keys = random.fold(key, torch.arange(numbers.start, numbers.stop, device=key.device))
            batches = engine.batching.split(keys)
            classes = torch.cat([classify(with_noise(image, part, self.sigma)) for part in batches])
            return torch.bincount(1 + classes.cpu(), minlength=1 + engine.model.classes)

        def vote_on_each(x: Tensor, y: Tensor, keys: Key) -> dict[str, Tensor]:
            rows = zip(x, MISCLASSIFICATION.labels(y, len(x)).tolist(), keys, strict=True)
            found = [self._vote(partial(count, image, key), label) for image, label, key in rows]
            columns = map(torch.tensor, zip(*found, strict=True))
            return dict(zip(Smoothed._fields, columns, strict=True))

        return Smoothed(**engine.map("votes", vote_on_each, stage="smoothing", one_by_one=True))

    def _open_journal(self, engine: Engine) -> None:
        """Resume only for a model that still answers alike under noise, where it votes."""
        x = engine.examples.first(PROBED_IMAGES, engine.world.device)
        noisy = x + self.sigma * random.normal(random.key(0, x.device), x.shape)
        nearby = linf(self.sigma, box=(float(noisy.min()) - 1, float(noisy.max()) + 1))
        engine.open_journal({"data": engine.examples.hash, "measurement": settings_digest(self)})
        engine.check_model(model_probe(engine.model, nearby, noisy))

    def _vote(self, count: Callable[[range], Tensor], label: int) -> tuple[int, bool, int]:
        """One image's entries in `Smoothed`. The rounds are the same whatever the batch size."""
        deadline = Deadline.after(math.inf if self.timeout is None else self.timeout)
        votes, counts = _ROUND, count(range(_ROUND))
        while not deadline.has_passed():
            wins = int(counts[1 + label])
            if self.settles(wins, votes):
                return int(counts.argmax()) - 1, self.proves(wins, votes), votes
            total = min(votes + _ROUND * (1 + votes // (8 * _ROUND)), self.most_votes)
            votes, counts = total, counts + count(range(votes, total))
        return int(counts.argmax()) - 1, False, votes


def with_noise(image: Tensor, keys: Key, sigma: float) -> Tensor:
    """A noisy copy of one image for each key."""
    return torch.add(image, random.normal_with_tails(keys, image.shape), alpha=sigma)


def l2_radius(threat: ThreatModel, values: int) -> float:
    """The radius of the smallest L2 ball that holds the threat model's, around so many values."""
    if threat.norm == "l2":
        return float(threat.eps)
    if threat.norm == "linf":
        return float(threat.eps) * math.sqrt(values)
    raise InputError(f"Smoothing proves a radius under l2 or linf, but not under {threat.norm}.")
