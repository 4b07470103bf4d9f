"""The sections [train], [execution] and [output], which concern the run as a whole."""

from dataclasses import fields
from typing import Literal

from ... import runs, training
from .base import Section, section
from .conditions import ATTACKED, where
from .objective import objective_that
from .schedule import AVERAGED
from .validation import VALIDATED
from .values import Auto


@section
class Train(Section):
    """The run as a whole."""

    epochs: int = 8
    """The length of the run. m-RWP makes two passes over the data in each epoch."""
    batch_size: int = 64
    """Examples in a step, over all devices."""
    seed: int = 0
    """Decides the initial weights, the order of the data and every random draw."""

    def stackable(self) -> tuple[str, ...]:
        return ("seed",)


@section
class Execution(Section):
    """How the steps are carried out. Resuming may change these, except to or from float16."""

    device: str | None = None
    """cpu, cuda or cuda:N. By default CUDA, where there is one."""
    precision: Literal["float32", "bfloat16", "float16", "mixed"] = "float32"
    """mixed is bfloat16 on a GPU that has it, float16 on an older one and float32 on a CPU. On
    a GPU, float32 uses TF32 in convolutions and matrix products."""
    attack_precision: Literal["auto", "same", "bfloat16", "int8"] = "auto"
    """Lower the attack's passes alone. auto takes the quickest precision that keeps 97% of the
    attack's gain, in training. One that you name is not measured, and acts in validation too."""
    accumulate: int = 1
    """Take each device's batch in this many parts, in validation too, to save memory."""
    part_size: int | None = None
    """Accumulate in as many more parts as it takes for each to have at most this many examples,
    on any number of devices. Batch norm sees one part at a time."""
    recompute: bool = False
    """Activation checkpointing: keep only the input of each block of the model, and compute the
    rest again in the backward pass. It saves memory, and takes longer."""
    ema_on_cpu: bool = False
    """Keep the averaged weights in the host's memory. Each step then waits for a copy of them."""
    tuned: bool = True
    """On a CPU, use the tuned kernels where they suit the model. They need a C++ compiler, and
    change only rounding."""
    channels_last: bool | Auto = "auto"
    """By default on, but off for a factory, whose code may assume a layout."""
    batch_norm: Literal["average", "broadcast", "sync"] = "average"
    """On several devices: average the running statistics, take those of the first, or normalise
    over the whole batch."""
    compile: bool | Auto = "auto"
    """By default only if the run is long enough to repay it, and the compilers are there."""
    cuda_graph: bool | Auto = "auto"
    """Launch each step as one CUDA graph. By default on GPUs, but not with code of your own,
    whose Python would run only once."""
    deterministic: bool = False
    """Use only deterministic CUDA kernels."""
    timeout: float = 600.0
    """Seconds that a process waits for the others before it gives up."""

    acts_when = {
        "attack_precision": [ATTACKED, objective_that(lambda part: part.has_attack_passes)],
        "ema_on_cpu": [AVERAGED],
    }

    def build(self) -> training.Execution:
        return training.Execution(**{name: getattr(self, name) for name in STEP_OPTIONS})


STEP_OPTIONS = [each.name for each in fields(training.Execution) if hasattr(Execution, each.name)]
"""The options of [execution] that the step takes, under the same names."""


@section
class Output(runs.Output, Section):
    """What a run keeps, besides its state, its metrics and its last and best checkpoints."""

    acts_when = {
        "keep_best": [VALIDATED],
        "project": [where("output.trackers", lambda names: "wandb" in names, "has wandb")],
    }
