"""Measuring robustness: attack suites, with sanity checks, on any model.

`measure` runs a list of measurements on a model and some examples. `evaluate` is its short form for
one suite.
"""

from ._agreement import agreement
from ._evaluate import evaluate
from .engine.engine import Engine, Measurement, measure
from .engine.options import Options
from .inputs.examples import Examples
from .inputs.other_model import OtherModel
from .measurements.checklist import Checklist
from .measurements.curve import Curve
from .measurements.minimum import MinimumRadii
from .measurements.proof import Proof
from .measurements.proof_by_smoothing import ProofBySmoothing
from .measurements.robustness import Robustness
from .measurements.transfer import Transfer
from .measurements.union import Union
from .result import Audit, Progress, Proofs, Result, StageResult
from .search.stages import Stage
from .suites.named import SUITES, check_suite

__all__ = [
    "SUITES",
    "Audit",
    "Checklist",
    "Curve",
    "Engine",
    "Examples",
    "Measurement",
    "MinimumRadii",
    "Options",
    "OtherModel",
    "Progress",
    "Proof",
    "ProofBySmoothing",
    "Proofs",
    "Result",
    "Robustness",
    "Stage",
    "StageResult",
    "Transfer",
    "Union",
    "agreement",
    "check_suite",
    "evaluate",
    "measure",
]
