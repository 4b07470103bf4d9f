"""What all speed-ups share: the test of agreement, and the estimate of memory."""

import math

import pytest
import torch
from torch import nn

from fnrobust.speed.check import distance, is_close
from fnrobust.speed.memory import activation_bytes, is_out_of_memory

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("found", "expected", "options", "close"),
    [
        ([3, 4.4], [3, 4], {}, True),
        ([3, 4.6], [3, 4], {}, False),
        ([3, 4.6], [3, 4], {"slack": 0.2}, True),
        ([[3, 4]], [3, 4], {}, False),
        ([3, 4, NAN], [3, 4, 0], {}, False),
        ([3, 4, INF], [3, 4, 0], {}, False),
        ([3, 4, NAN, -INF], [3, 4, NAN, -INF], {}, True),
        ([3, 4, 1], [3, 4, NAN], {}, False),
        ([3, 4, 9, 0], [3, 4, 0, 0], {"outliers": 0.05}, True),
        ([3, 4, 9, 9], [3, 4, 0, 0], {"outliers": 0.05}, False),
    ],
)
def test_closeness_is_relative_to_the_expected_norm(found, expected, options, close):
    assert is_close(torch.tensor(found), torch.tensor(expected), 0.1, **options) == close


def test_each_leaf_is_judged_alone():
    large, small = torch.tensor([1e6]), torch.tensor([1.0])
    assert is_close([large, None], [large + 1, None], 0.1)
    assert not is_close([large, small], [large, 2 * small], 0.1)
    assert not is_close([large, None], [large, small], 0.1)
    assert distance(torch.tensor([True, False]), torch.tensor([False, False])) == 1


@pytest.mark.parametrize(
    ("message", "lacks_memory"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("FIND was unable to find an engine to execute this computation", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_the_libraries_words_for_lack_of_memory(message, lacks_memory):
    assert is_out_of_memory(RuntimeError(message)) == lacks_memory


def test_activations_are_counted_once_and_weights_not_at_all():
    net = nn.Sequential(nn.Linear(10, 100), nn.ReLU(), nn.Linear(100, 2))
    assert activation_bytes(net, torch.zeros(5, 10)) == 4 * (10 + 100)
