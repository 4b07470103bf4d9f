"""The optimisers that a configuration can name."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from ._transform import Transform
from .optimizers.adam import adabelief, adam, adamw, lamb, nadam, radam
from .optimizers.momentum import lion, rmsprop, sgd
from .optimizers.muon import muon


class Optimizer(NamedTuple):
    """A row of `OPTIMIZERS`.

    Attributes:
        factory: `factory(lr, *, weight_decay, mask, ...)`.
        lr: The peak rate that suits training from scratch.
        lr_power: The rate grows with the batch size to this power.
        weight_decay: The decay that suits training from scratch. It is large if it is decoupled,
            since the rate then scales it.
    """

    factory: Callable[..., Transform]
    lr: float = 3e-3
    lr_power: float = 0.5
    weight_decay: float = 5e-4

    @property
    def keywords(self) -> frozenset[str]:
        """The options that it takes, such as `momentum` or `betas`."""
        return frozenset(list(inspect.signature(self.factory).parameters)[1:])


OPTIMIZERS = {
    "sgd": Optimizer(sgd, lr=0.1, lr_power=1.0),
    "adam": Optimizer(adam),
    "adamw": Optimizer(adamw, weight_decay=1.0),
    "lamb": Optimizer(lamb, weight_decay=1.0),
    "lion": Optimizer(lion, lr=3e-4, lr_power=1.0, weight_decay=1.0),
    "adabelief": Optimizer(adabelief, weight_decay=1.0),
    "rmsprop": Optimizer(rmsprop, lr_power=1.0),
    "radam": Optimizer(radam),
    "nadam": Optimizer(nadam),
    "muon": Optimizer(muon, weight_decay=1.0),
}
