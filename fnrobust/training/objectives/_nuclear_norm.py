"""The nuclear norm of a matrix whose rows lie on several processes, without an SVD."""

import math

import torch
from torch import Tensor

from ...parallel import World
from .memory import gather_rows


def _polar_scales(least: float) -> list[float]:
    """Scalings that carry singular values from `least` to 1 soonest (Chen and Chow 2014)."""
    scales = []
    while least < 1 - 1e-8:
        scale = math.sqrt(3 / (1 + least + least**2))
        least = (3 - (scale * least) ** 2) * scale * least / 2
        scales.append(scale)
    return scales


_POLAR_SCALES = _polar_scales(1e-6)


def nuclear_norm_terms(rows: Tensor, world: World) -> Tensor:
    """A term for each row, whose sum over all processes is the nuclear norm, and has its gradient.

    With D = U·S·Vᵀ, that gradient is U·Vᵀ and the norm is ⟨U·Vᵀ, D⟩. The Newton–Schulz iteration
    finds U·Vᵀ by products alone. An SVD would wait for a GPU, and so could not be in a CUDA graph.
    """
    rows = rows.flatten(1)
    whole = gather_rows(rows.detach(), world).double()
    tall = whole.shape[0] > whole.shape[1]
    x = (whole.T if tall else whole) / (torch.linalg.matrix_norm(whole) + 1e-30)
    for scale in _POLAR_SCALES:
        x = torch.addmm(x, x @ x.T, x, beta=1.5 * scale, alpha=-0.5 * scale**3)
    polar = (x.T if tall else x).chunk(world.size)[world.rank]
    return (polar.to(rows.dtype) * rows).sum(1)
