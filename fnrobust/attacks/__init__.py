"""Attacks as pure functions: `attack(score, x, key) -> x_adv`.

`score(x)` gives a loss for each example, so an attack needs to know nothing of models or labels.
"""

from ._apgd import apgd
from ._fab import fab
from ._losses import cross_entropy, dlr, kl, margin, random_targets
from ._norms import L1, L2, Linf, l1, l2, linf
from ._pgd import fgsm, n_fgsm, pgd
from ._square import square
from ._trace import TracePoint, trace
from .call import Attack, best_of, with_random_start
from .direct import perturb
from .pixels import l0, patch
from .score import ModelScore, Reading, Score
from .search import Move, Search
from .tables import ATTACKS, LOSSES, THREAT_MODELS, parse_number, threat_model
from .threat import ThreatModel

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
    "Reading",
    "Score",
    "Search",
    "ThreatModel",
    "TracePoint",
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
    "square",
    "threat_model",
    "trace",
    "with_random_start",
]
