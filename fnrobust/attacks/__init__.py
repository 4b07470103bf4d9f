"""Attacks as pure functions: `attack(score, x, key) -> x_adv`.

`score(x)` gives a loss for each example, so an attack needs to know nothing of models or labels.
The threat models and the losses are here too, so that one import serves.
"""

from ..goals import LOSSES, cross_entropy, dlr, kl, margin, random_targets
from ..searches import Attack, ModelScore, Move, Reading, Score, Search
from ..threats import (
    L1,
    L2,
    THREAT_MODELS,
    Linf,
    Pixels,
    ThreatModel,
    l0,
    l1,
    l2,
    linf,
    parse_number,
    patch,
    threat_model,
)
from ._anneal import anneal
from ._apgd import apgd
from ._combine import best_of, softens, worst_of
from ._fab import fab
from ._pgd import fgsm, n_fgsm, pgd
from ._square import square
from ._trace import TracePoint, trace
from .builtin import with_random_start
from .direct import perturb
from .table import ATTACKS

__all__ = [
    "ATTACKS",
    "L1",
    "L2",
    "LOSSES",
    "THREAT_MODELS",
    "Attack",
    "Linf",
    "ModelScore",
    "Move",
    "Pixels",
    "Reading",
    "Score",
    "Search",
    "ThreatModel",
    "TracePoint",
    "anneal",
    "apgd",
    "best_of",
    "cross_entropy",
    "dlr",
    "fab",
    "fgsm",
    "kl",
    "l0",
    "l1",
    "l2",
    "linf",
    "margin",
    "n_fgsm",
    "parse_number",
    "patch",
    "perturb",
    "pgd",
    "random_targets",
    "softens",
    "square",
    "threat_model",
    "trace",
    "with_random_start",
    "worst_of",
]
