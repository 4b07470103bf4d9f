"""The shell round the pure step: the loop, sweeps, checkpoints and logs."""

from ._checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ._experiment import Experiment, Output, Validation
from ._loop import fit
from ._result import Run, Sweep
from ._signals import Interrupted
from ._sweep import sweep

__all__ = [
    "Checkpoint",
    "Experiment",
    "Interrupted",
    "Output",
    "Run",
    "Sweep",
    "Validation",
    "fit",
    "load_checkpoint",
    "save_checkpoint",
    "sweep",
]
