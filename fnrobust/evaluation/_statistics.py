"""Intervals and tests, all two-sided and at 95%."""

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
    count = gained + lost
    whole = math.lgamma(count + 1) - count * math.log(2)
    tail = (
        math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        for k in range(min(gained, lost) + 1)
    )
    return min(2 * math.fsum(tail), 1.0)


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
    low, high = 0.0, 13.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_tails(middle, len(values) - 1) > 0.05 else (low, middle)
    return statistics.fmean(values), high * statistics.stdev(values) / math.sqrt(len(values))


def welch(a: Sequence[float], b: Sequence[float]) -> float | None:
    """The p-value that two samples have one mean, with the degrees of freedom rounded down.

    It is None where there is no spread to judge by.
    """
    if min(len(a), len(b)) < 2:
        return None
    u, v = (statistics.variance(sample) / len(sample) for sample in (a, b))
    if u + v == 0:
        return None
    freedom = (u + v) ** 2 / (u**2 / (len(a) - 1) + v**2 / (len(b) - 1))
    t = abs(statistics.fmean(a) - statistics.fmean(b)) / math.sqrt(u + v)
    return _t_tails(t, int(freedom + 1e-9))


def _t_tails(t: float, freedom: int) -> float:
    """P(|T| > t), by the finite series that a whole number of degrees of freedom gives."""
    angle = math.atan(t / math.sqrt(freedom))
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) ** odd
    for k in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (k + 1) / (k + 2)
    inside = math.sin(angle) * total
    return max(1 - (2 / math.pi * (angle + inside) if odd else inside), 0.0)
