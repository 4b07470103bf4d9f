import pytest

from fnrobust.evaluation import _statistics as statistics


def test_intervals_and_tests_match_known_values():
    assert statistics.wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert statistics.wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert statistics.mcnemar(1, 9) == pytest.approx(2 * 11 / 1024)
    assert statistics.mcnemar(0, 0) == 1
    assert statistics.holm([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])
    assert statistics.mean_interval([1, 2, 3]) == pytest.approx((2, 4.3027 / 3**0.5), abs=1e-4)
    # t = 2.776 with 4 degrees of freedom is the two-sided 5% point.
    shift = 2.7764 * (2 / 3) ** 0.5
    assert statistics.welch([1, 2, 3], [1 + shift, 2 + shift, 3 + shift]) == pytest.approx(
        0.05, abs=1e-4
    )
