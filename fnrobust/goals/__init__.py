"""Goals: what counts as a broken example, and the losses that an attack climbs to get there."""

from ._goal import Goal, Loss, Reads
from ._losses import class_numbers, cross_entropy, dlr, kl, margin, predictions, random_targets
from ._misclassification import LOSSES, MISCLASSIFICATION, Misclassification
from ._other_tasks import MultiLabel, Regression
from ._targeted import Targeted

__all__ = [
    "LOSSES",
    "MISCLASSIFICATION",
    "Goal",
    "Loss",
    "Misclassification",
    "MultiLabel",
    "Reads",
    "Regression",
    "Targeted",
    "class_numbers",
    "cross_entropy",
    "dlr",
    "kl",
    "margin",
    "predictions",
    "random_targets",
]
