"""The majority vote of a randomised model, from as many passes as it takes to be sure of it.

Votes are drawn in rounds, each of which makes four times as many. An image leaves as soon as an
exact binomial test tells two classes apart. The error rate is divided among the rounds and the
rival classes, so it holds whichever of them ends the vote.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...goals import predictions
from ...speed.memory import Batching
from ..inputs.model import InspectedModel
from ..inputs.outputs import Logits

ERROR_RATE = 0.001
"""The most that the chance can be of confirming a candidate whose majority vote is still right."""

MOST_VOTES = 2**17
QUICK_VOTES = 2**7
"""For a candidate in the middle of a search, which goes on if that many cannot confirm it."""

_PREDICTION_VOTES = 2**13
_TOTALS = [MOST_VOTES // 4**i for i in reversed(range(7))]  # The votes after each round.
_GIVE_UP = 0.01  # The error rate of giving up on a candidate, which only lets its image stand.
_MOST_PASSES = 2**11  # Of one image's vote, however few votes a pass gives.
_PROBES = 16


class Voter:
    """Takes the votes of one model. A vote is for a class, or for none if its logits are NaN."""

    def __init__(self, model: InspectedModel, batching: Batching) -> None:
        self._model = model
        self._batching = batching
        self._shares_draws: bool | None = None

    def shares(self, x: Tensor) -> Tensor:
        """Each class's share of the votes, with ties broken by its mean probability."""

        def ballots(outputs: Tensor, rows: Tensor) -> Tensor:
            probabilities = torch.nn.functional.pad(outputs.softmax(1), (0, 1))
            return torch.stack([_one_hot_vote(outputs), probabilities], 1)

        def decided(sums: Tensor) -> Tensor:
            first, second = sums[:, 0].topk(2).values.T
            return _chance_of(first, second) <= ERROR_RATE / len(_TOTALS)

        votes, probabilities = self._count(x, _PREDICTION_VOTES, ballots, decided).unbind(1)
        total = votes.sum(1, keepdim=True)
        return ((votes + probabilities / total) / total)[:, :-1]

    def verdicts(
        self, x: Tensor, is_broken: Callable[[Tensor, Tensor], Tensor], most: int
    ) -> tuple[Tensor, Tensor]:
        """Whether each image is shown to be broken, and the class that then wins (−1 for none).

        It is, if some class has more broken passes than any class has unbroken ones.

        Args:
            is_broken: From the outputs of some rows of `x`, and those rows, to the goal's verdicts.
            most: The most votes to cast on an image.
        """
        tests = len(_TOTALS) * self._model.classes

        def ballots(outputs: Tensor, rows: Tensor) -> Tensor:
            vote, broken = _one_hot_vote(outputs), is_broken(outputs, rows)[:, None]
            return torch.stack([vote.where(broken, 0), vote.where(~broken, 0)], 1)

        def shown_broken(votes: Tensor) -> Tensor:
            broken, unbroken = votes.amax(2).T
            return _chance_of(broken, unbroken) <= ERROR_RATE / tests

        def decided(votes: Tensor) -> Tensor:
            broken, unbroken = votes.amax(2).T
            return shown_broken(votes) | (_chance_of(unbroken, broken) <= _GIVE_UP)

        votes = self._count(x, most, ballots, decided)
        winner = votes[:, 0].argmax(1)
        return shown_broken(votes), winner.masked_fill(winner == self._model.classes, -1)

    def _count(
        self,
        x: Tensor,
        most: int,
        ballots: Callable[[Tensor, Tensor], Tensor],
        decided: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """The sum of `ballots` (N×2×(K+1)) over each image's passes, until it is `decided`."""
        if self._shares_draws is None:
            self._shares_draws = _shares_draws(self._model, x[:1], self._batching.size)
        votes_in_a_pass = 1 if self._shares_draws else self._batching.size
        most = min(most, _MOST_PASSES * votes_in_a_pass)
        sums = torch.zeros(len(x), 2, self._model.classes + 1, device=x.device)
        undecided = torch.arange(len(x), device=x.device)
        drawn = 0
        for total in _TOTALS:
            if total > most or not len(undecided):
                break
            for rows in self._batches(undecided, total - drawn):
                sums.index_add_(0, rows, ballots(self._model(x[rows]).float(), rows))
            undecided = undecided[~decided(sums[undecided])]
            drawn = total
        return sums

    def _batches(self, rows: Tensor, count: int) -> Iterator[Tensor]:
        """Each row `count` times. Its copies share a batch only if their votes are independent."""
        copies = 1 if self._shares_draws else max(self._batching.size // len(rows), 1)
        for start in range(0, count, copies):
            yield from self._batching.split(rows.repeat(min(copies, count - start)))


def _one_hot_vote(outputs: Tensor) -> Tensor:
    """A column for each class, and a last one for outputs that name no class."""
    columns = outputs.shape[1] + 1
    return torch.nn.functional.one_hot(predictions(outputs) % columns, columns).float()


def _chance_of(leading: Tensor, trailing: Tensor) -> Tensor:
    """The chance that a fair coin gives one side at least this lead."""
    from scipy import special

    fewer = trailing.long().cpu().numpy()
    total = (leading + trailing).long().cpu().numpy()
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
    between_passes = passes.mean(1).var(0).sum()
    within_a_pass = passes.var(1).mean(0).sum()
    independent = count * between_passes < 3 * within_a_pass
    return not independent
