"""Checking the radius and the box that a built-in threat model is given."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, check_range
from ..torch_internals.tracing import is_plain_eager
from ._threat_model import UNIT, Threat, ThreatModel


def checked(kind: type[Threat], eps: Any, box: Any) -> Threat:
    """A threat model of this class, from numbers, lists, arrays or tensors."""
    if isinstance(eps, str):
        raise InputError(f"eps must be a number. For text, call threat_model(norm, {eps!r}).")
    eps = _number_or_tensor(eps)
    check_range("eps", eps, at_least=0)
    if isinstance(eps, Tensor) and eps.ndim:
        for extreme in _extremes(eps):
            check_range("eps", extreme, at_least=0)
    if box is UNIT:
        return kind(eps, box=UNIT)
    if not isinstance(box, (tuple, list)) or len(box) != 2:
        raise InputError(f"box must be the lowest and highest pixel value, but is {box!r}.")
    low, high = _number_or_tensor(box[0]), _number_or_tensor(box[1])
    for width in _extremes(high - low):
        check_range("The box's upper end, less its lower,", width, above=0)
    return kind(eps, box=(low, high))


def _number_or_tensor(value: Any) -> Any:
    if isinstance(value, (int, float, Tensor)):
        return value
    tensor = torch.as_tensor(value)
    return tensor.float() if tensor.ndim else float(value)


def _extremes(value: Any) -> list[float]:
    """The lowest and highest value, or none if reading them would stall a GPU or a compiler."""
    if not isinstance(value, Tensor):
        return [value]
    if is_plain_eager() and value.is_cpu:
        return [float(extreme) for extreme in value.aminmax()]
    return []


def radius_of_image(threat: ThreatModel, x: Tensor) -> Any:
    """`threat.radius_for(x)`, for a threat model whose pixels cannot have radii of their own."""
    radius = threat.radius_for(x)
    if isinstance(radius, Tensor) and math.prod(radius.shape[1:]) > 1:
        raise InputError(
            f"Under {threat.norm} a radius holds for a whole image, so eps must be a number or "
            f"have one for each example, but its shape is {tuple(radius.shape)}."
        )
    return radius
