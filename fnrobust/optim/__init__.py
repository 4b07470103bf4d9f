"""Optimisers as gradient transformations, and what surrounds them in a step.

That is weight perturbation, preconditioning, clipping, averaging of weights, and schedules.
"""

from ._ema import Average, ema, ema_schedule
from ._perturb import Perturbation, arwp, awp, mixed_rwp, rwp, sam
from ._schedules import Schedule, noise_schedule, radius_schedule, scale_rate
from ._transform import Transform, chain, clip_adaptive, clip_by_norm, clip_by_value
from ._weight_noise import WeightNoise, weight_noise
from .curvature.capture import Captures, capture
from .curvature.kfac import ekfac, kfac
from .curvature.preconditioner import Preconditioner
from .optimizers.adam import adabelief, adam, adamw, lamb, nadam, radam
from .optimizers.adapter import from_torch
from .optimizers.decay import decay_mask
from .optimizers.momentum import lion, rmsprop, sgd
from .optimizers.muon import muon
from .rates import Rate, RateSchedule

__all__ = [
    "Average",
    "Captures",
    "Perturbation",
    "Preconditioner",
    "Rate",
    "RateSchedule",
    "Schedule",
    "Transform",
    "WeightNoise",
    "adabelief",
    "adam",
    "adamw",
    "arwp",
    "awp",
    "capture",
    "chain",
    "clip_adaptive",
    "clip_by_norm",
    "clip_by_value",
    "decay_mask",
    "ekfac",
    "ema",
    "ema_schedule",
    "from_torch",
    "kfac",
    "lamb",
    "lion",
    "mixed_rwp",
    "muon",
    "nadam",
    "noise_schedule",
    "radam",
    "radius_schedule",
    "rmsprop",
    "rwp",
    "sam",
    "scale_rate",
    "sgd",
    "weight_noise",
]
