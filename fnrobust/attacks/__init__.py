"""Attacks as pure functions: `attack(score, x, key) -> x_adv`.

`score(x)` gives a loss for each example, so an attack knows nothing of models or labels.
"""

from ._apgd import apgd
from ._fab import fab
from ._losses import cross_entropy, dlr, kl, margin, random_targets
from ._pgd import fgsm, pgd
from ._search import Attack, Score, best_of
from ._square import square
from ._threat import ThreatModel, l1, l2, linf, parse_number, threat_model
from ._trace import TracePoint, trace

__all__ = [
    "Attack",
    "Score",
    "ThreatModel",
    "TracePoint",
    "apgd",
    "best_of",
    "cross_entropy",
    "dlr",
    "fab",
    "fgsm",
    "kl",
    "l1",
    "l2",
    "linf",
    "margin",
    "parse_number",
    "pgd",
    "random_targets",
    "square",
    "threat_model",
    "trace",
]
