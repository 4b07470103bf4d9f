"""The majority vote of a randomised model, from as many passes as it takes to be sure of it.

Votes are drawn in rounds, each of which makes four times as many. An image leaves as soon as an
exact binomial test tells two classes apart. The error rate is divided among the rounds and the
rival classes, so it holds whichever of them ends the vote.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...attacks.score import predictions
from ..inputs.model import Logits
from .batching import Batching

ERROR_RATE = 0.001
"""The most that the chance can be of confirming a candidate whose majority vote is still right."""

MOST_VOTES = 2**17
QUICK_VOTES = 2**7
"""For a candidate in the middle of a search, which goes on if that many cannot confirm it."""

_PREDICTION_VOTES = 2**13
_TOTALS = [MOST_VOTES // 4**i for i in reversed(range(7))]  # The votes after each round.
_GIVE_UP = 0.01  # The test that a candidate fails. An error there only lets an image stand.
_MOST_PASSES = 2**11  # Of one image's vote, however few votes a pass gives.
_PROBES = 16


class Voter:
    """Takes the votes of one model."""

    def __init__(self, model: Logits, batching: Batching) -> None:
        self.model, self.batching = model, batching
        self.shares_draws: bool | None = None

    def shares(self, x: Tensor) -> Tensor:
        """Each class's share of the votes, with ties broken by its mean probability."""

        def decided(votes: Tensor, rows: Tensor) -> Tensor:
            first, second = votes.topk(2).values.T
            return _chance_of(first, second) <= ERROR_RATE / len(_TOTALS)

        votes, probabilities = self._vote(x, _PREDICTION_VOTES, decided)
        total = votes.sum(1, keepdim=True)
        return (votes[:, :-1] + probabilities / total) / total

    def verdicts(self, x: Tensor, y: Tensor, most: int) -> Tensor:
        """The class that is shown to outvote each label, or else the label. −1 is no class."""

        def rivals(votes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The leading rival, whether it is shown to win, and whether to lose."""
            own = votes.gather(1, labels[:, None])[:, 0]
            theirs, rival = votes.scatter(1, labels[:, None], 0).max(1)
            tests = len(_TOTALS) * (votes.shape[1] - 1)
            wins = _chance_of(theirs, own) <= ERROR_RATE / tests
            return rival, wins, _chance_of(own, theirs) <= _GIVE_UP

        def decided(votes: Tensor, rows: Tensor) -> Tensor:
            _, wins, loses = rivals(votes, y[rows])
            return wins | loses

        votes, _ = self._vote(x, most, decided)
        rival, wins, _ = rivals(votes, y)
        return torch.where(wins, rival.masked_fill(rival == votes.shape[1] - 1, -1), y)

    def _vote(
        self, x: Tensor, most: int, decided: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The votes for each class and then for none, and the sum of the probabilities."""
        if self.shares_draws is None:
            self.shares_draws = _shares_draws(self.model, x[:1], self.batching.size)
        most = min(most, _MOST_PASSES * (1 if self.shares_draws else self.batching.size))
        classes = self.model(x[:1]).shape[1]
        votes = torch.zeros(len(x), classes + 1, device=x.device)
        probabilities = torch.zeros(len(x), classes, device=x.device)
        undecided, drawn = torch.arange(len(x), device=x.device), 0
        for total in _TOTALS:
            if total > most or not len(undecided):
                break
            for rows in self._batches(undecided, total - drawn):
                logits = self.model(x[rows]).float()
                ballots = torch.nn.functional.one_hot(
                    predictions(logits) % (classes + 1), classes + 1
                )
                votes.index_add_(0, rows, ballots.float())
                probabilities.index_add_(0, rows, logits.softmax(1))
            undecided, drawn = undecided[~decided(votes[undecided], undecided)], total
        return votes, probabilities

    def _batches(self, rows: Tensor, count: int) -> Iterator[Tensor]:
        """Each row `count` times. Its copies share a batch only if their votes are independent."""
        copies = 1 if self.shares_draws else max(self.batching.size // len(rows), 1)
        for start in range(0, count, copies):
            yield from self.batching.split(rows.repeat(min(copies, count - start)))


def _chance_of(leading: Tensor, trailing: Tensor) -> Tensor:
    """The chance that a fair coin gives one side at least this lead."""
    from scipy import special

    fewer, total = trailing.long().cpu().numpy(), (leading + trailing).long().cpu().numpy()
    return torch.from_numpy(special.bdtr(fewer, total, 0.5)).to(leading.device)


def _shares_draws(model: Logits, image: Tensor, batch_size: int) -> bool:
    """Whether a draw serves a whole batch, as one random crop or noise in the weights does.

    The mean over copies of an image then varies more between passes than their spread explains.
    """
    count = min(batch_size, 4 * _PROBES)
    if count < 2:
        return True
    copies = image.repeat_interleave(count, 0)
    passes = torch.stack([model(copies.clone()).double() for _ in range(_PROBES)])
    between, within = passes.mean(1).var(0).sum(), passes.var(1).mean(0).sum()
    return not count * between < 3 * within
