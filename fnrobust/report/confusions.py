"""Which class an attack turns into which."""

from collections import Counter
from collections.abc import Sequence

from pydantic import PositiveInt, computed_field

from .record import Record
from .statistics import wilson_interval


class Confusion(Record):
    """How many images of one class end as another.

    Attributes:
        n: The images of the class. Under a target, only those that were aimed at `into`.
        turned: How many of them the model calls `into`, after the attack.
        already: How many it called so before.
    """

    name: str
    into: str
    n: PositiveInt
    turned: int
    already: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rate(self) -> float:
        return self.turned / self.n

    @computed_field  # type: ignore[prop-decorator]
    @property
    def interval(self) -> list[float]:
        return list(wilson_interval(self.turned, self.n))


def confusions_of(
    names: Sequence[str],
    labels: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    targets: Sequence[int] | None,
) -> list[Confusion]:
    """Each pair of classes that was aimed at, or else that occurred. The surest comes first.

    Args:
        before: The class that the model gives each clean image.
        after: That of each image after the attack, or −1 for none.
    """
    already = Counter(zip(labels, before, strict=True))
    turned = Counter(zip(labels, after, strict=True))
    if targets is None:
        sizes = Counter(labels)
        tried = {(label, into): sizes[label] for label, into in turned if into not in (label, -1)}
    else:
        tried = Counter(zip(labels, targets, strict=True))
        already = _counts_on_target(labels, before, targets)
        turned = _counts_on_target(labels, after, targets)
    confusions = [
        Confusion(
            name=names[label],
            into=names[into],
            n=n,
            turned=turned[label, into],
            already=already[label, into],
        )
        for (label, into), n in sorted(tried.items())
    ]
    return sorted(confusions, key=lambda confusion: -confusion.interval[0])


def _counts_on_target(
    labels: Sequence[int], predictions: Sequence[int], targets: Sequence[int]
) -> Counter[tuple[int, int]]:
    rows = zip(labels, predictions, targets, strict=True)
    return Counter((label, target) for label, prediction, target in rows if prediction == target)
