"""Objectives, the state, and the step that is composed from attacks and optimisers."""

from .._types import Batch
from ._criteria import Criterion, binary_cross_entropy, cross_entropy, jensen_shannon
from ._objectives import Forward, Objective, adversarial, mart, standard, trades
from ._state import Method, State
from ._trainer import Execution, Trainer, make_trainer

__all__ = [
    "Batch",
    "Criterion",
    "Execution",
    "Forward",
    "Method",
    "Objective",
    "State",
    "Trainer",
    "adversarial",
    "binary_cross_entropy",
    "cross_entropy",
    "jensen_shannon",
    "make_trainer",
    "mart",
    "standard",
    "trades",
]
