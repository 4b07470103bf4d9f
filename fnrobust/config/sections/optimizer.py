"""The section [optimizer]: the update of the weights."""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from torch import nn

from ... import models, optim
from ...errors import InputError, unknown
from ...optim.optimizers.by_name import defaults_of, is_adapted, optimizer_class
from ...plugins import is_factory
from .base import Factory, Part, Settings, entries, section
from .conditions import is_set, one_of
from .values import Auto, Table

MakeOptimizer = Callable[[Settings], optim.Transform]
"""From the settings of a step to its optimiser."""

_CLIPS = {"norm": optim.clip_by_norm, "value": optim.clip_by_value, "adaptive": optim.clip_adaptive}

_DECOUPLED_DECAY = 1.0
"""The usual decay where it is decoupled. It is large, because the learning rate scales it."""


class OptimizerContext(NamedTuple):
    """What an optimiser needs from outside its section."""

    module: nn.Module
    image_shape: tuple[int, ...]
    batch_size: int


@section
class Optimizer(Part):
    """The update."""

    usual_lr: ClassVar[float] = 3e-3
    usual_decay: ClassVar[float] = 5e-4
    usual_lr_power: ClassVar[float | None] = None
    """With None, `optim.scale_rate` goes by the name."""
    fits_cuda_graph: ClassVar[bool] = True

    name: str
    """Each follows torch.optim, or timm where torch has none."""
    lr: float | Auto = "auto"
    """The peak rate. By default 0.1 for SGD, 0.0003 for Lion and otherwise 0.003, and a tenth of
    that when starting from trained weights. FARE without LoRA takes a 300th."""
    base_batch_size: int | None = None
    """The batch size that `lr` is meant for. The rate is then scaled to the real one."""
    lr_power: float | None = None
    """The power of that scaling. By default ½ for the Adam family and otherwise 1."""
    clip: float | None = None
    """The limit of gradient clipping."""
    clip_mode: Literal["norm", "value", "adaptive"] = "norm"
    """One norm over all tensors, each entry, or each unit relative to its weights."""

    acts_when = {
        "lr_power": [is_set("optimizer.base_batch_size")],
        "clip_mode": [is_set("optimizer.clip")],
    }

    def stackable(self) -> tuple[str, ...]:
        return ("lr",)

    def usual_values(self) -> tuple[float, float]:
        """The rate and the decay that suit training from scratch."""
        return self.usual_lr, self.usual_decay

    def settled(self, *, rate_divisor: int, trained: bool) -> Self:
        """With the usual rate and decay. `trained`: the run starts from trained weights."""
        rate, decay = self.usual_values()
        return self.with_auto_as(
            lr=float(f"{rate / rate_divisor:g}"),  # 0.0003, and not 0.00030000000000000003.
            weight_decay=decay / 10 if trained else decay,
        )

    def peak_rate(self, batch_size: int) -> float:
        if self.base_batch_size is None:
            return float(self.lr)
        return optim.scale_rate(
            float(self.lr),
            batch_size,
            base_batch_size=self.base_batch_size,
            optimiser=self.name,
            power=self.usual_lr_power if self.lr_power is None else self.lr_power,
        )

    def settings(self) -> Settings:
        return {}

    def build(self, context: OptimizerContext) -> MakeOptimizer:
        """The optimiser, with any clipping before it."""
        make = self.unclipped(context)
        if self.clip is None:
            return make
        clip = _CLIPS[self.clip_mode](self.clip)
        return lambda settings: optim.chain(clip, make(settings))

    def unclipped(self, context: OptimizerContext) -> MakeOptimizer:
        raise NotImplementedError


@section
class _WithDecay(Optimizer):
    weight_decay: float | Auto = "auto"
    """Decoupled in muon, adamw, lamb, lion and adabelief, and by default 1. The others add it to
    the gradient, and by default take 0.0005. Either default is a tenth for trained weights."""
    decay_mask: Literal["none", "rank", "name", "timm", "batch-norm"] = "rank"
    """What is not decayed: nothing; biases and vectors; names that contain one of `no_decay`;
    as rank, plus the model's own list; batch-norm layers."""
    no_decay: tuple[str, ...] = ("bn", ".bias")
    """See `decay_mask`."""

    acts_when = {
        "decay_mask": [is_set("optimizer.weight_decay")],
        "no_decay": [is_set("optimizer.weight_decay"), one_of("optimizer.decay_mask", "name")],
    }

    def stackable(self) -> tuple[str, ...]:
        return ("lr", "weight_decay")

    def settings(self) -> Settings:
        return {"weight_decay": self.weight_decay} if self.weight_decay else {}

    def mask(self, module: nn.Module) -> dict[str, bool]:
        """Which of the module's trainable tensors are decayed."""
        params = {name: p for name, p in module.named_parameters() if p.requires_grad}
        return optim.decay_mask(params, self.decay_mask, names=self.no_decay, module=module)

    def maker(
        self, function: Callable[..., optim.Transform], module: nn.Module, **keywords: Any
    ) -> MakeOptimizer:
        """For `function(lr, *, weight_decay, mask, …)`. A keyword that is None is left out."""
        given = {name: value for name, value in keywords.items() if value is not None}
        mask = self.mask(module)
        return lambda settings: function(
            settings["lr"], weight_decay=settings.get("weight_decay", 0.0), mask=mask, **given
        )


@section
class _WithMomentum(_WithDecay):
    momentum: float = 0.9
    """The decay of the running sum of gradients."""


@section
class _WithBetas(_WithDecay):
    betas: tuple[float, float] | None = None
    """By default (0.9, 0.999), and for Lion (0.9, 0.99)."""


@section
class _WithEps(_WithDecay):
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
class Adapted(_WithDecay):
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
