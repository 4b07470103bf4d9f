"""Objectives, the state, and the step that is composed from attacks and optimisers."""

from ..tree.types import Batch
from ._execution import Execution
from ._state import Method, State
from ._trainer import Trainer, make_trainer
from .objectives.basic import adversarial, mart, standard, trades
from .objectives.criteria import Criterion, binary_cross_entropy, cross_entropy, jensen_shannon
from .objectives.fare import fare
from .objectives.gaussian import gaussian
from .objectives.ibp import ibp, ibp_initialize, ibp_ramp
from .objectives.one_step import fgsm_pgi, free, nuat
from .objectives.protocols import Forward, Measure, Metrics, Objective, Sizes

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
    "Trainer",
    "adversarial",
    "binary_cross_entropy",
    "cross_entropy",
    "fare",
    "fgsm_pgi",
    "free",
    "gaussian",
    "ibp",
    "ibp_initialize",
    "ibp_ramp",
    "jensen_shannon",
    "make_trainer",
    "mart",
    "nuat",
    "standard",
    "trades",
]

# A stored run resumes only with its objective's file unchanged, and that file may use this name.
StatefulObjective = Objective
