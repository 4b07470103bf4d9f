import numpy as np
import pytest

from fnrobust.report import statistics
from fnrobust.report.differences import paired_test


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


def test_the_paired_interval_is_walds_with_half_an_example_added_to_each_cell():
    # Agresti and Min's definition, worked from the four cells and their scores.
    for both, gained, lost, neither in ((50, 12, 3, 35), (0, 0, 9, 1), (20, 0, 0, 0)):
        cells = np.array([both, gained, lost, neither]) + 0.5
        scores, total = np.array([0, 1, -1, 0]), cells.sum()
        mean = np.average(scores, weights=cells)
        half = 1.959964 * np.sqrt(np.average((scores - mean) ** 2, weights=cells) / total)
        found = statistics.paired_interval(gained, lost, int(total) - 2)
        assert found == pytest.approx((max(mean - half, -1), mean + half), abs=1e-6)


def test_a_comparison_puts_the_interval_on_the_side_of_the_better_model():
    test = paired_test([True] * 53 + [False] * 47, [False] * 3 + [True] * 62 + [False] * 35)
    assert test["difference"] == 0.09 and test["p"] == pytest.approx(2 * 576 / 2**15)
    assert test["interval"] == pytest.approx([0.01330, 0.16317], abs=1e-4)
