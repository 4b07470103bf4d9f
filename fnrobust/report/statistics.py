"""Intervals and tests, all two-sided and at 95%. SciPy is slow to import, so functions do it."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """Wilson's (1927) interval for an accuracy, which holds at 0% and 100% too."""
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    # At the two ends, rounding would leave the interval just short of the accuracy itself.
    low = 0.0 if correct == 0 else centre - half
    high = 1.0 if correct == total else centre + half
    return low, high


def mcnemar(gained: int, lost: int) -> float:
    """The exact p-value that two models are equally accurate, from where they disagree."""
    from scipy import stats

    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """An interval for a difference in accuracy on the same examples (Agresti and Min 2005)."""
    difference = (gained - lost) / (total + 2)
    disagreement = (gained + lost + 1) / (total + 2)
    half = _Z * math.sqrt((disagreement - difference**2) / (total + 2))
    return max(difference - half, -1.0), min(difference + half, 1.0)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values adjusted for there being several (Holm 1979)."""
    count = len(p_values)
    smallest_first = sorted(range(count), key=lambda i: p_values[i])
    adjusted = [0.0] * count
    highest = 0.0
    for rank, i in enumerate(smallest_first):
        highest = max(highest, (count - rank) * p_values[i])
        adjusted[i] = min(highest, 1.0)
    return adjusted


def mean_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of Student's interval for it. One value has no interval."""
    if len(values) < 2:
        return values[0], None
    from scipy import stats

    t = float(stats.t.ppf(0.975, len(values) - 1))
    return statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values))


def welch(a: Sequence[float], b: Sequence[float]) -> float | None:
    """The p-value that two samples have one mean, or None with no spread to judge by."""
    both_constant = len(set(a)) == 1 and len(set(b)) == 1
    if len(a) < 2 or len(b) < 2 or both_constant:
        return None
    from scipy import stats

    first = statistics.fmean(a), statistics.stdev(a), len(a)
    second = statistics.fmean(b), statistics.stdev(b), len(b)
    return float(stats.ttest_ind_from_stats(*first, *second, equal_var=False).pvalue)
