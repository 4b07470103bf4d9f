"""Measuring robustness: attack suites, with sanity checks, on any model."""

from ._agreement import agreement
from ._evaluate import evaluate
from .result import Audit, Progress, Result, StageResult
from .suites.named import SUITES, check_suite
from .suites.stages import Stage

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
