"""A threat model as an evaluation holds it: at each radius, on the device, and for each batch."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from ... import random
from ...errors import InputError, check_range
from ...threats import SLACK, THREAT_MODELS, UNIT, ThreatModel, copy_with, threat_model

ROUNDED_RADIUS = 1.001
"""How far, in radii, rounding may carry a point that a projection gave."""


def is_usual(threat: ThreatModel) -> bool:
    """Whether its name and its radius say all about it."""
    kind = THREAT_MODELS.get(threat.norm)
    return (
        kind is not None
        and type(kind.build(0.0)) is type(threat)
        and not isinstance(threat.eps, Tensor)
        and not any(isinstance(end, Tensor) for end in threat.box)
        and tuple(threat.box) == UNIT
    )


def largest_radius(threat: ThreatModel) -> float:
    """The radius, or the largest if examples or pixels have their own."""
    return float(threat.eps.max() if isinstance(threat.eps, Tensor) else threat.eps)


def at_radii(
    threat: ThreatModel, radii: Sequence[float], shape: Sequence[int]
) -> list[ThreatModel]:
    """The threat model at its own radius and at these, in rising order, for images of a shape."""
    eps = threat.eps
    if isinstance(eps, Tensor) and eps.numel() > 1:
        if radii:
            raise InputError("More radii need a threat model whose own radius is one number.")
        shaped = threat.radius_for(torch.empty(tuple(shape), device="meta"))
        assert isinstance(shaped, Tensor)
        if eps.ndim == 1 and shaped.shape[0] == 1:
            # A radius for each feature, which a batch of as many rows must not take for its own.
            return [threat.with_radius(eps[None])]
        return [threat]
    threats = []
    for radius in sorted({float(eps), *map(float, radii)}):
        check_range("eps", radius, at_least=0)
        is_given = type(eps) is float and radius == eps
        threats.append(threat if is_given else threat.with_radius(radius))
        if is_usual(threats[-1]):
            threat_model(threat.norm, radius)  # Refuses 8 for 8/255.
    return threats


def on_device(threat: ThreatModel, device: torch.device) -> ThreatModel:
    """The threat model with its tensors on a device."""
    return _map_tensors(threat, lambda name, tensor: tensor.to(device))


def for_examples(threat: ThreatModel, rows: Tensor, shape: Sequence[int]) -> ThreatModel:
    """The threat model of some of the examples. It is `threat` itself if all have the same.

    A tensor belongs to the examples if it has their axes and a row for each. So does a radius
    with one axis.
    """
    count = shape[0]

    def select(name: str, tensor: Tensor) -> Tensor:
        has_batch_axis = tensor.ndim == len(shape) or (name == "eps" and tensor.ndim == 1)
        if has_batch_axis and count > 1 and len(tensor) == count:
            return tensor[rows.to(tensor.device)]
        return tensor

    return _map_tensors(threat, select)


def for_first(threat: ThreatModel, x: Tensor, shape: Sequence[int]) -> ThreatModel:
    """The threat model of `x`, which are the first of the examples, on their device."""
    return on_device(for_examples(threat, torch.arange(len(x)), shape), x.device)


def _map_tensors(threat: ThreatModel, change: Callable[[str, Tensor], Tensor]) -> ThreatModel:
    changed: dict[str, Any] = {}
    for name, value in vars(threat).items():
        old, structure = optree.tree_flatten(value)
        new = [change(name, leaf) if isinstance(leaf, Tensor) else leaf for leaf in old]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            changed[name] = optree.tree_unflatten(structure, new)
    return copy_with(threat, **changed) if changed else threat


def check_threat(threat: ThreatModel, x: Tensor) -> None:
    """Refuse a threat model whose methods disagree, as no attack could then succeed."""
    name = f"The threat model {threat.norm}"
    far = x + 10 * random.normal(random.key(0, x.device), x.shape)
    z = threat.project(far, x)
    if z.shape != x.shape or threat.ascend(far).shape != x.shape:
        raise InputError(f"{name} must keep the shape of the images in project and in ascend.")
    if threat.size(z - x).shape != x.shape[:1]:
        raise InputError(f"{name} must give a size for each image.")
    if not in_box(threat, z).all():
        raise InputError(f"{name} projects outside its box. End project with self.clamp_to_box.")
    if not in_ball(threat, z - x).all():
        raise InputError(
            f"{name} projects to a perturbation of size {float(threat.size(z - x).max()):.6g}, "
            "which is past its radius. Its methods project and size must agree."
        )


def in_ball(threat: ThreatModel, delta: Tensor) -> Tensor:
    """Whether each perturbation is within the radius, but for rounding."""
    return threat.relative_size(torch.nn.functional.softshrink(delta, 1e-6)) <= ROUNDED_RADIUS


def in_box(threat: ThreatModel, z: Tensor) -> Tensor:
    """Whether each image is within the box, but for rounding."""
    return ((threat.clamp_to_box(z) - z).abs() <= SLACK).flatten(1).all(1)
