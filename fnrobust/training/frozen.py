"""Frozen parameters lie among a state's buffers. Its other copies of the model share them."""

from collections.abc import Collection

from ..models import Model
from ..models.stateless.functional import Run
from ..tree.types import Weights

Pair = tuple[Weights, Weights]
"""Parameters and buffers."""


def frozen_names(model: Model) -> frozenset[str]:
    """Those of the model's buffers that are parameters of its module."""
    if not isinstance(model.apply, Run):
        return frozenset()
    return frozenset(n for n, _ in model.apply.module.named_parameters() if n in model.buffers)


def without(pair: Pair, frozen: Collection[str]) -> Pair:
    return pair[0], {name: t for name, t in pair[1].items() if name not in frozen}


def sharing(pair: Pair, buffers: Weights) -> Pair:
    """`pair`, with those of `buffers` that it lacks."""
    return pair[0], {**buffers, **pair[1]}
