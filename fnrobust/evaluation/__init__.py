"""Measuring robustness: attack suites, with sanity checks, on any model."""

from ._agreement import agreement
from ._evaluate import evaluate
from .result import Audit, Progress, Result, StageResult
from .search.stages import Stage
from .suites.named import SUITES, check_suite

__all__ = [
    "SUITES",
    "Audit",
    "Progress",
    "Result",
    "Stage",
    "StageResult",
    "agreement",
    "check_suite",
    "evaluate",
]
