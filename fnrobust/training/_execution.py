"""The choices that change how a step is computed, and not what it computes."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import InputError, check_range, choose, unknown
from ..speed.precision import PRECISIONS, AttackPrecision

Precision = Literal["float32", "bfloat16", "float16"]
BatchNorm = Literal["average", "broadcast", "sync"]


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a step is carried out."""

    precision: Precision = "float32"
    """The type of convolutions and matrix products, in the attack too. Weights stay in float32.
    With float16 the loss is scaled, and a step whose gradient overflows is skipped."""
    accumulate: int = 1
    """Attack and differentiate each process's batch in this many parts, to save memory."""
    channels_last: bool = False
    """Keep images and kernels in the layout that convolutions prefer. In a stack, `vmap` joins
    the members' channels and so decides the layout."""
    batch_norm: BatchNorm = "average"
    """On several processes: normalise with each one's own statistics, and "average" the running
    ones or "broadcast" those of rank 0; or "sync", to normalise over the whole batch."""
    compile: bool = False
    """Compile with torch.compile. On a CPU this needs a C++ compiler. The model's passes are left
    as they are where the tuned kernels are quicker, and where the compiler cannot follow them: in
    TorchScript, under activation checkpointing, and in a module that cannot be copied."""
    backend: str = "inductor"
    """The backend of torch.compile."""
    cuda_graph: bool = False
    """Launch the whole step as one CUDA graph. Nothing in it may wait for the device."""
    tuned: bool = True
    """On a CPU in float32, use the tuned kernels where they suit the model, if they can be built
    and give the model's own values and gradients. They change only rounding."""
    attack_precision: AttackPrecision | Literal["auto"] = "same"
    """Lowers the attack's passes alone, and not the weights' gradient. "int8" needs the tuned
    kernels of a ViT or a ConvNeXt. With "auto" a run measures and chooses; a trainer by itself has
    nothing to measure on, and lowers nothing."""
    recompute: bool = False
    """Activation checkpointing: keep only the input of each block of the model, and compute the
    rest again in the backward pass. A block is a compound item of a `Sequential` or a `ModuleList`.
    This costs one more forward pass, and the model's passes are then not compiled."""
    ema_on_cpu: bool = False
    """Keep the averaged weights in the host's memory. Each step then waits for a copy of the
    weights, and `state.ema` is on the CPU."""
    part_size: int | None = None
    """Accumulate in as many more parts as it takes for each to have at most this many examples.
    So batch norm sees as many on one device as on several."""

    def __post_init__(self) -> None:
        attack_precisions = ("auto", *get_args(AttackPrecision))
        if self.attack_precision not in attack_precisions:
            raise unknown("attack_precision", self.attack_precision, attack_precisions)
        choose("precision", self.precision, PRECISIONS)
        can_be_tuned = self.tuned and self.precision == "float32" and not self.recompute
        if self.attack_precision == "int8" and not can_be_tuned:
            raise InputError(
                "attack_precision=int8 needs the tuned kernels, and so tuned=true, "
                "precision=float32 and recompute=false."
            )
        check_range("accumulate", self.accumulate, at_least=1)
        check_range("part_size", self.part_size, at_least=1)
        if self.batch_norm not in get_args(BatchNorm):
            raise unknown("batch_norm", self.batch_norm, get_args(BatchNorm))

    @property
    def is_lowered(self) -> bool:
        """Whether it asks for any pass in less than float32."""
        return self.precision.lower() != "float32" or self.attack_precision in ("bfloat16", "int8")


def parts_for(execution: Execution, examples: int) -> int:
    """The number of parts in which a process takes its share of a batch."""
    largest = execution.part_size
    if largest is None or examples <= largest * execution.accumulate:
        return execution.accumulate
    for size in range(largest, largest // 2, -1):
        if examples % size == 0:
            return examples // size
    raise InputError(
        f"A device's {examples} examples cannot be cut into equal parts of about "
        f"execution.part_size, which is {largest}. Choose a batch size that gives a multiple of it."
    )
