"""Objectives, the state, and the step that is composed from attacks and optimisers."""

from ..tree._types import Batch
from ._criteria import Criterion, binary_cross_entropy, cross_entropy, jensen_shannon
from ._execution import Execution
from ._fare import fare
from ._objectives import adversarial, mart, standard, trades
from ._one_step import fgsm_pgi, free, nuat
from ._protocols import Forward, Measure, Metrics, Objective, Sizes, StatefulObjective
from ._state import Method, State
from ._trainer import Trainer, make_trainer

__all__ = [
    "Batch",
    "Criterion",
    "Execution",
    "Forward",
    "Measure",
    "Method",
    "Metrics",
    "Objective",
    "Sizes",
    "State",
    "StatefulObjective",
    "Trainer",
    "adversarial",
    "binary_cross_entropy",
    "cross_entropy",
    "fare",
    "fgsm_pgi",
    "free",
    "jensen_shannon",
    "make_trainer",
    "mart",
    "nuat",
    "standard",
    "trades",
]
