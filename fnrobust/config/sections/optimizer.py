"""The section [optimizer]: the update of the weights."""

from dataclasses import field
from functools import partial
from typing import Annotated

from ... import models, optim
from ...errors import InputError, unknown
from ...optim.optimizers.by_name import defaults_of, is_adapted, optimizer_class
from ...plugins import is_factory
from .base import Factory, entries, section
from .optimizer_base import MakeOptimizer, Optimizer, OptimizerContext, WithDecay
from .values import Table

_DECOUPLED_DECAY = 1.0
"""The usual decay where it is decoupled. It is large, because the learning rate scales it."""


@section
class _WithMomentum(WithDecay):
    momentum: float = 0.9
    """The decay of the running sum of gradients."""


@section
class _WithBetas(WithDecay):
    betas: tuple[float, float] | None = None
    """By default (0.9, 0.999), and for Lion (0.9, 0.99)."""


@section
class _WithEps(WithDecay):
    eps: float | None = None
    """Added to the denominator. By default the optimiser's usual value."""


@section
class Sgd(_WithMomentum):
    """Gradient descent with momentum."""

    usual_lr = 0.1

    name: str = "sgd"
    nesterov: bool = False
    """Use Nesterov's momentum."""

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(optim.sgd, context.module, momentum=self.momentum, nesterov=self.nesterov)


@section
class Adam(_WithEps, _WithBetas):
    """Adam."""

    name: str = "adam"

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(optim.adam, context.module, betas=self.betas, eps=self.eps)


@section
class AdamW(_WithEps, _WithBetas):
    """Adam with decoupled weight decay."""

    usual_decay = _DECOUPLED_DECAY

    name: str = "adamw"

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(optim.adamw, context.module, betas=self.betas, eps=self.eps)


@section
class Lamb(_WithEps, _WithBetas):
    """Adam with a step for each tensor that follows its norm."""

    usual_decay = _DECOUPLED_DECAY

    name: str = "lamb"
    options: Annotated[Table, entries("optimizer.options", max_grad_norm=float)] = field(
        default_factory=dict
    )
    """lamb takes `max_grad_norm`."""

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(
            optim.lamb, context.module, betas=self.betas, eps=self.eps, **self.options
        )


@section
class Lion(_WithBetas):
    """The sign of the momentum."""

    usual_lr = 3e-4
    usual_decay = _DECOUPLED_DECAY

    name: str = "lion"

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(optim.lion, context.module, betas=self.betas)


@section
class AdaBelief(_WithEps, _WithBetas):
    """Adam that divides by the gradient's deviation from its mean."""

    usual_decay = _DECOUPLED_DECAY

    name: str = "adabelief"

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(optim.adabelief, context.module, betas=self.betas, eps=self.eps)


@section
class RmsProp(_WithEps, _WithMomentum):
    """RMSprop."""

    name: str = "rmsprop"
    options: Annotated[Table, entries("optimizer.options", alpha=float)] = field(
        default_factory=dict
    )
    """rmsprop takes `alpha`."""

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(
            optim.rmsprop, context.module, momentum=self.momentum, eps=self.eps, **self.options
        )


@section
class RAdam(_WithEps, _WithBetas):
    """Rectified Adam."""

    name: str = "radam"

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(optim.radam, context.module, betas=self.betas, eps=self.eps)


@section
class NAdam(_WithEps, _WithBetas):
    """Adam with Nesterov's momentum."""

    name: str = "nadam"
    options: Annotated[Table, entries("optimizer.options", momentum_decay=float)] = field(
        default_factory=dict
    )
    """nadam takes `momentum_decay`."""

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(
            optim.nadam, context.module, betas=self.betas, eps=self.eps, **self.options
        )


@section
class Muon(_WithEps, _WithBetas, _WithMomentum):
    """Orthogonalised momentum for the hidden weights, and AdamW for the rest."""

    usual_decay = _DECOUPLED_DECAY

    name: str = "muon"
    options: Annotated[
        Table, entries("optimizer.options", iterations=int, scaling=str, adamw_factor=float)
    ] = field(default_factory=dict)
    """muon takes `iterations`, `scaling` and `adamw_factor`."""

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        return self.maker(
            optim.muon,
            context.module,
            hidden=models.hidden_weights(context.module, context.image_shape),
            momentum=self.momentum,
            betas=self.betas,
            eps=self.eps,
            **self.options,
        )


@section
class Adapted(WithDecay):
    """Any class of torch.optim or timm, with its own usual rate and decay. Its update is not
    compiled, captured in a CUDA graph or stacked."""

    fits_cuda_graph = False

    options: Table = field(default_factory=dict)
    """torch/NAME and timm/NAME take the other keywords of their class, such as `betas`."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return ("torch/NAME", "timm/NAME")

    @classmethod
    def match(cls, text: str) -> str | None:
        name = text.strip().lower()
        return name if is_adapted(name) and not is_factory(name) else None

    def stackable(self) -> tuple[str, ...]:
        return ()

    def usual_values(self) -> tuple[float, float]:
        defaults = defaults_of(optimizer_class(self.name))
        return defaults.get("lr") or 1e-3, defaults.get("weight_decay") or 0.0

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        kind = optimizer_class(self.name)
        known = defaults_of(kind).keys()
        for name in self.options:
            if name in ("lr", "weight_decay"):
                raise InputError(f"Give optimizer.{name} itself, not as an entry of its options.")
            if name not in known:
                raise unknown("entry of optimizer.options,", name, known)
        function = partial(optim.from_torch, kind, peak_lr=self.peak_rate(context.batch_size))
        if "weight_decay" in known:
            return self.maker(function, context.module, **self.options)
        if self.weight_decay:
            raise InputError(f"optimizer.weight_decay would have no effect: {self.name} has none.")
        options = self.options
        return lambda settings: function(settings["lr"], **options)


@section
class OwnOptimizer(Factory, Optimizer):
    """`FACTORY(lr)` returns the optimiser."""

    returns = (optim.Transform, "an optim.Transform")
    usual_lr_power = 1.0

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        make = self.load(float(self.lr))
        return lambda settings: make(settings["lr"])


OPTIMIZERS = (
    Sgd,
    Adam,
    AdamW,
    Lamb,
    Lion,
    AdaBelief,
    RmsProp,
    RAdam,
    NAdam,
    Muon,
    Adapted,
    OwnOptimizer,
)
