"""What the optimisers of the section [optimizer] share: the rate, clipping and weight decay."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import nn

from ... import optim
from ...tree.types import Weights
from .base import Part, Settings, section
from .conditions import is_set, one_of
from .values import Auto

MakeOptimizer = Callable[[Settings], optim.Transform]
"""From the settings of a step to its optimiser."""

_CLIPS = {"norm": optim.clip_by_norm, "value": optim.clip_by_value, "adaptive": optim.clip_adaptive}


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
class WithDecay(Optimizer):
    weight_decay: float | Auto = "auto"
    """Decoupled in muon, adamw, lamb, lion and adabelief, and by default 1. The others add it to
    the gradient, and by default take 0.0005. Either default is a tenth for trained weights, and
    0 under the objective ibp."""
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
        params: Weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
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
