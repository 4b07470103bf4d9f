"""The choices that change how a step is computed, and not what it computes."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import InputError, check_range, choose, unknown
from ..speed.precision import PRECISIONS

Precision = Literal["float32", "bfloat16", "float16"]
AttackPrecision = Literal["same", "bfloat16"]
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
    """On a CPU in float32, use the tuned convolution where it suits the model, if it can be built
    and gives the model's own values and gradients. It changes only rounding."""
    attack_precision: AttackPrecision = "same"
    """With "bfloat16" the attack's passes alone are lowered, and the weights' gradient is not."""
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
        if self.attack_precision not in get_args(AttackPrecision):
            raise unknown("attack_precision", self.attack_precision, get_args(AttackPrecision))
        choose("precision", self.precision, PRECISIONS)
        check_range("accumulate", self.accumulate, at_least=1)
        check_range("part_size", self.part_size, at_least=1)
        if self.batch_norm not in get_args(BatchNorm):
            raise unknown("batch_norm", self.batch_norm, get_args(BatchNorm))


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
