"""The shell round the pure step: the loop, sweeps, checkpoints and logs."""

from ._result import Run, Sweep
from .experiment import Experiment, Output, Validation
from .loop.fit import fit
from .signals import Interrupted
from .storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from .sweeps.sweep import sweep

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
