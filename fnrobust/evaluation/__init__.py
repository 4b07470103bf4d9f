"""Measuring robustness: attack suites, with sanity checks, on any model."""

from ._agreement import agreement
from ._evaluate import evaluate
from ._result import Audit, Progress, Result, StageResult
from ._suites import Stage

__all__ = ["Audit", "Progress", "Result", "Stage", "StageResult", "agreement", "evaluate"]
