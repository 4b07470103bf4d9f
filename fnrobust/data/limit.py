"""Which examples a limit takes: the first ones if they are shuffled, and else an even spread."""

import numpy as np

_DEVIATIONS = 6
_LOG_ODDS = 25
"""Shuffled labels pass either of these bounds less than once in a million times."""


def limited_rows(labels: np.ndarray, count: int) -> np.ndarray:
    """The positions of `count` of these examples, in rising order."""
    if count >= len(labels):
        return np.arange(len(labels))
    _, first_rows, numbers = np.unique(labels, return_index=True, return_inverse=True)
    if not (is_grouped(labels) or _begins_unfairly(numbers, count)):
        return np.arange(count)
    by_class = np.argsort(first_rows[numbers], kind="stable")
    return np.sort(by_class[evenly_spaced(len(labels), count)])


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """At most `count` positions, evenly spaced below `total`."""
    count = min(count, total)
    return np.arange(count) * total // count


def is_grouped(labels: np.ndarray) -> bool:
    """Whether several classes are sorted, or follow themselves far more often than by chance."""
    sizes, total = np.unique(labels, return_counts=True)[1], len(labels)
    if len(sizes) == 1:
        return False
    if len(sizes) == total:
        return bool((labels[1:] > labels[:-1]).all() or (labels[1:] < labels[:-1]).all())
    repeats = np.count_nonzero(labels[1:] == labels[:-1])
    by_chance = (sizes * (sizes - 1.0)).sum() / total
    deviation = np.sqrt(by_chance * (1 - by_chance / total)) + 1
    return bool(repeats == total - len(sizes) or repeats > by_chance + _DEVIATIONS * deviation)


def _begins_unfairly(numbers: np.ndarray, count: int) -> bool:
    """Whether a class's share of the first examples is past Chernoff's bound for a fair sample."""
    from scipy.special import rel_entr

    shares = np.bincount(numbers) / len(numbers)
    first = np.bincount(numbers[:count], minlength=len(shares)) / count
    divergence = rel_entr(first, shares) + rel_entr(1 - first, 1 - shares)
    return bool(count * divergence.max() > _LOG_ODDS)
