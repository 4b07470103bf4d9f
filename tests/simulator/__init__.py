"""Simulated CUDA devices, whose tensors say `cuda:0` and compute on the CPU.

`run` starts a command with them, and docs/devices.md says what they can and cannot show. A test
that needs to count or to limit something takes the fixture `simulated`, which is this module.
"""

from .inductor import building
from .ledger import counting
from .memory import capacity

__all__ = ["building", "capacity", "counting"]
