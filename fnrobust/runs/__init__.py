"""The shell round the pure step: the loop, sweeps, checkpoints and logs."""

from ._checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ._experiment import Experiment, Output, Run, Validation
from ._loop import fit
from ._signals import Interrupted
from ._sweep import sweep

__all__ = [
    "Checkpoint",
    "Experiment",
    "Interrupted",
    "Output",
    "Run",
    "Validation",
    "fit",
    "load_checkpoint",
    "save_checkpoint",
    "sweep",
]
