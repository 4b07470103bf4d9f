"""Simulated CUDA devices, whose tensors say `cuda:0` and compute on the CPU.

`run` starts a command with them, and docs/devices.md says what they can and cannot show. A test
that needs to count or to limit something takes the fixture `simulated`, which is this module.
"""

from .graphs import live as live_graphs
from .inductor import building
from .ledger import Hang, counting
from .memory import capacity, cudnn_capacity
from .nccl import silent_peer

__all__ = [
    "Hang",
    "building",
    "capacity",
    "counting",
    "cudnn_capacity",
    "live_graphs",
    "silent_peer",
]
