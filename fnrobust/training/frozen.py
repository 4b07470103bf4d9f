"""Keeping one copy of each frozen parameter.

Frozen parameters lie among a state's buffers. The average of the weights and a teacher that is the
initial model hold the very same tensors, and so cost no memory for them.
"""

from collections.abc import Collection

from ..models import Model
from ..models.stateless.functional import ModuleApply
from ..tree.types import Weights

ModelWeights = tuple[Weights, Weights]
"""Parameters and buffers."""


def frozen_names(model: Model) -> frozenset[str]:
    """Those of the model's buffers that are parameters of its module."""
    if not isinstance(model.apply, ModuleApply):
        return frozenset()
    parameters = dict(model.apply.module.named_parameters())
    return frozenset(parameters.keys() & model.buffers.keys())


def without_frozen(weights: ModelWeights, frozen: Collection[str]) -> ModelWeights:
    params, buffers = weights
    return params, {name: t for name, t in buffers.items() if name not in frozen}


def with_frozen(weights: ModelWeights, all_buffers: Weights) -> ModelWeights:
    """The inverse of `without_frozen`: the buffers that are missing come from `all_buffers`."""
    params, buffers = weights
    return params, {**all_buffers, **buffers}
