"""Telling whether code still computes what it did, so that a run or an evaluation may resume.

A model, an attack or a hook is a function, which has no description to store. So it is called on
fixed inputs, and its outputs are stored. That is a probe. Code that was only reworded gives the
same outputs, and a change anywhere in what it calls or reads gives others.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from . import random
from .speed.check import is_close

Probe = Callable[[], Mapping[str, Sequence[Tensor]]]
"""Calls some code on fixed inputs, and returns small tensors under the name of what they show."""

Outputs = dict[str, list[list[float]]]
"""What a probe returned, with each tensor as a flat list, so that JSON can hold it."""


def outputs_of(probe: Probe, device: torch.device) -> Outputs:
    """Run a probe, with torch's generators seeded. One that fails has no outputs.

    Users' code may need the real model or a real batch, which is no reason to stop the work.
    """
    try:
        with random.forked(random.key(0), device):
            returned = probe()
    except Exception:
        return {}
    return {
        name: [tensor.detach().flatten().double().tolist() for tensor in tensors]
        for name, tensors in returned.items()
    }


def changed(stored: Outputs, probe: Probe, device: torch.device, *, tolerance: float) -> list[str]:
    """The names under which a probe no longer gives the stored outputs.

    A name that only one side has is not compared. Nor is one whose outputs differ from call to
    call, as when the code has a random generator or a counter of its own.

    Args:
        tolerance: How far each tensor may be from the stored one, as a share of its norm.
    """
    if not stored:
        return []
    # Always twice, so that processes whose probes work together make the same calls.
    now, again = outputs_of(probe, device), outputs_of(probe, device)
    repeatable = [name for name in now if _agree(now[name], again.get(name, []), tolerance)]
    compared = [name for name in repeatable if name in stored]
    return [name for name in compared if not _agree(stored[name], now[name], tolerance)]


def sketch(tensor: Tensor) -> Tensor:
    """Two numbers to store for a large tensor: its norm, and a fixed random projection of it."""
    values = tensor.detach().flatten().double().nan_to_num(0.0, 1e30, -1e30)
    direction = random.normal(random.key(1, values.device), values.shape).double()
    return torch.stack([values.norm(), values @ direction])


def _agree(expected: list[list[float]], found: list[list[float]], tolerance: float) -> bool:
    def tensors(outputs: list[list[float]]) -> list[Tensor]:
        return [torch.tensor(values, dtype=torch.float64) for values in outputs]

    if len(found) != len(expected):
        return False
    return is_close(tensors(found), tensors(expected), tolerance, slack=1e-12)
