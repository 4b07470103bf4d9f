"""Intervals and tests, all two-sided and at 95%. SciPy is slow to import, so it waits for use."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """Wilson's (1927) interval for an accuracy, which holds at 0% and 100% too."""
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return 0.0 if correct == 0 else centre - half, 1.0 if correct == total else centre + half


def mcnemar(gained: int, lost: int) -> float:
    """The exact p-value that two models are equally accurate, from the examples they split."""
    from scipy import stats

    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """An interval for a difference in accuracy on the same examples (Agresti and Min 2005)."""
    difference, split = (gained - lost) / (total + 2), (gained + lost + 1) / (total + 2)
    half = _Z * math.sqrt((split - difference**2) / (total + 2))
    return max(difference - half, -1.0), min(difference + half, 1.0)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values adjusted for there being several (Holm 1979)."""
    adjusted, highest = list(p_values), 0.0
    for rank, i in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[i] = highest = min(max(highest, (len(p_values) - rank) * p_values[i]), 1.0)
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
    if min(len(a), len(b)) < 2 or len(set(a)) == len(set(b)) == 1:
        return None
    from scipy import stats

    u, v = ((statistics.fmean(each), statistics.stdev(each), len(each)) for each in (a, b))
    return float(stats.ttest_ind_from_stats(*u, *v, equal_var=False).pvalue)
