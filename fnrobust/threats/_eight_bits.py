"""The points of a threat model that an image file can hold: those with 8 bits in each channel."""

import math

import torch
from torch import Tensor

from ..errors import InputError
from ..rows import per_row
from ._table import THREAT_MODELS
from ._threat_model import UNIT, ThreatModel

_TOP = 255
_NOISE = 1e-3  # In levels. A pixel that is this near to a level lies on it.
_ROUNDED_DOWN = 1e-7  # The share by which a radius such as 8/255 may fall short, as a float32.


def levels_of(z: Tensor) -> Tensor:
    """The nearest level of each pixel, from 0 to 255, as a float."""
    return (z * _TOP).round()


def nearest_8_bit(z: Tensor) -> Tensor:
    """The images as they would be read back from a file, whatever that does to their distance."""
    return _image_of(levels_of(z))


def is_8_bit(x: Tensor) -> bool:
    """Whether every pixel lies on a level."""
    return bool(((x * _TOP - levels_of(x)).abs() <= _NOISE).all())


def check_8_bit(threat: ThreatModel) -> None:
    """Refuse a threat model that might not allow the rounded form of one of its points."""
    is_named = any(type(kind.build(0.0)) is type(threat) for kind in THREAT_MODELS.values())
    has_unit_box = not any(isinstance(end, Tensor) for end in threat.box) and threat.box == UNIT
    if not (is_named and has_unit_box):
        raise InputError(
            f"8 bits need pixels in [0, 1], and one of {', '.join(THREAT_MODELS)}. Under a threat "
            "model of your own, round in its method project."
        )


def round_within(threat: ThreatModel, z: Tensor, x: Tensor) -> Tensor:
    """Allowed points `z` of the 8-bit images `x`, moved to 8-bit points that are allowed too.

    Each pixel is rounded toward `x`, and then away from it if the radius has room. Under L2 and L1
    those that lost most go first. Where an attack has converged, they have the largest gradient.
    """
    clean = levels_of(x)
    change = threat.clamp_to_box(z) * _TOP - clean
    length = change.abs()
    if threat.order in (1, 2):
        steps = _spend_radius(threat, length)
    else:
        steps = (length - _NOISE).ceil().clamp_min(0)
    if threat.order == math.inf:
        steps = steps.minimum(_radius_in_levels(threat, x).floor().to(x.dtype))
    return _image_of(clean + change.sign() * steps)


def size_in_8_bits(threat: ThreatModel, z: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The exact size of each change between 8-bit images, and whether it is within the radius."""
    change = (levels_of(z) - levels_of(x)).double()
    if threat.chooses_positions:
        return threat.size(change), threat.relative_size(change) <= 1
    within = threat.relative_size(change) <= _TOP * (1 + _ROUNDED_DOWN)
    return threat.size(change) / _TOP, within


def _spend_radius(threat: ThreatModel, length: Tensor) -> Tensor:
    """The whole steps of each pixel, from the lengths of their changes in levels."""
    excess = per_row(threat.relative_size(length) / _TOP, length).clamp_min(1)
    wanted = (length / excess).flatten(1)
    steps = wanted.floor()
    lost, order = (wanted - steps).sort(dim=1, descending=True, stable=True)
    powers = steps.double() ** threat.order
    costs = ((steps.double() + 1) ** threat.order - powers).gather(1, order)
    room = _radius_in_levels(threat, length).reshape(-1, 1) ** threat.order
    affordable = costs.cumsum(1) <= room - powers.sum(1, keepdim=True)
    raised = (affordable & (lost > _NOISE)).to(steps.dtype)
    return steps.scatter_add(1, order, raised).view_as(length)


def _radius_in_levels(threat: ThreatModel, x: Tensor) -> Tensor:
    radius = x.new_zeros((), dtype=torch.float64) + threat.radius_for(x)
    return radius * (_TOP * (1 + _ROUNDED_DOWN))


def _image_of(levels: Tensor) -> Tensor:
    # CUDA divides by a Python number through its reciprocal, which rounds differently.
    return levels / levels.new_full((), _TOP)
