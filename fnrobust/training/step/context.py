"""What the stages of a step share: the model, the method, and how they are to be run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...parallel import World
from ...speed.quick import PLAIN, Form
from .._state import Method
from .forward import ModelPass
from .guards import ModelChecks

KEY_STRIDE = 0x632BE59BD9B4E019
"""Added to a key from one pass to the next. Layers hash their keys, so this needs no hash."""


@dataclass
class Findings:
    """What is found out about the models in eager code, for later steps to use.

    Attributes:
        can_lower: For training and for inference mode, whether casting the weights before an
            attack gives the same logits as autocast does.
        teacher: The objective's teacher, once it has been made a function.
    """

    can_lower: dict[bool, bool] = field(default_factory=dict)
    teacher: ModelPass | None = None


@dataclass(frozen=True, kw_only=True)
class Context:
    """The first argument of every stage. It holds no tensor: those are all in the `State`.

    Attributes:
        method: `method(**settings)`, which a stage calls with the state's settings.
        dtype: The type of the loss's passes, or None for the weights' own.
        attack_dtype: The same for the attack's passes.
        attack_in_int8: The attack's passes run their linear layers in 8 bits.
        parts: The number of parts in which this process takes its batch.
        frozen: The names of the buffers that are frozen parameters.
        donate: The step may write into the state that it is given.
        in_place: It writes the whole new state there, as compiled and captured steps do.
        form: The quick form in which the model runs.
    """

    model: ModelPass
    method: Callable[..., Method]
    dtype: torch.dtype | None
    attack_dtype: torch.dtype | None
    attack_in_int8: bool = False
    parts: int
    channels_last: bool
    batch_norm: str
    world: World
    frozen: frozenset[str]
    donate: bool
    in_place: bool = False
    form: Form = PLAIN
    checks: ModelChecks = field(default_factory=ModelChecks)
    findings: Findings = field(default_factory=Findings)

    def laid_out(self, x: Tensor) -> Tensor:
        """The images, with their channels last in memory if the step wants that."""
        if not (self.channels_last and x.ndim == 4):
            return x
        # `contiguous` takes no memory format under vmap.
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
