"""A threat model as an evaluation holds it: on the device, and divided among batches."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from ... import random
from ...attacks import L1, L2, THREAT_MODELS, Linf, ThreatModel, threat_model
from ...attacks.call import SLACK
from ...attacks.rows import pick, wide
from ...attacks.threat import UNIT, altered, settle
from ...errors import InputError, check_range

_EXCESS = 1.001  # How far past the radius rounding may carry a point.


def is_usual(threat: ThreatModel) -> bool:
    """Whether its name and radius say all about it."""
    kind = THREAT_MODELS.get(threat.norm)
    return (
        kind is not None
        and type(kind.build(0.0)) is type(threat)
        and not isinstance(threat.eps, Tensor)
        and not any(isinstance(end, Tensor) for end in threat.box)
        and tuple(threat.box) == UNIT
    )


def largest_radius(threat: ThreatModel) -> float:
    return float(threat.eps.max() if isinstance(threat.eps, Tensor) else threat.eps)


def threats_for(
    threat: ThreatModel, radii: Sequence[float], shape: Sequence[int]
) -> tuple[ThreatModel, list[ThreatModel]]:
    """The threat model for images of this shape, and one for each radius in rising order."""
    eps = threat.eps
    if isinstance(eps, Tensor) and eps.numel() > 1:
        if radii:
            raise InputError("More radii need a threat model whose own radius is one number.")
        shaped = threat.radius_for(torch.empty(tuple(shape), device="meta"))
        assert isinstance(shaped, Tensor)
        if eps.ndim == 1 and shaped.shape[0] == 1:  # Or a batch might take it for its own.
            threat = threat.with_radius(eps[None])
        return threat, [threat]
    if type(eps) is not float:
        threat = threat.with_radius(float(eps))
    threats = []
    for radius in sorted({float(eps), *map(float, radii)}):
        check_range("eps", radius, at_least=0)
        if is_usual(threat):
            threat_model(threat.norm, radius)  # Refuses 8 for 8/255.
        threats.append(threat if radius == threat.eps else threat.with_radius(radius))
    return threat, threats


def on_device(threat: ThreatModel, device: torch.device) -> ThreatModel:
    return _mapped(threat, lambda name, tensor: tensor.to(device))


def for_examples(threat: ThreatModel, rows: Tensor, shape: Sequence[int]) -> ThreatModel:
    """The threat model of some of the examples. It is `threat` itself if all have the same.

    A tensor belongs to the examples if it has their axes and a row for each. So does a radius
    with one axis.
    """

    def selected(name: str, tensor: Tensor) -> Tensor:
        fits = tensor.ndim == len(shape) or (name == "eps" and tensor.ndim == 1)
        return tensor[rows.to(tensor.device)] if fits and len(tensor) == shape[0] > 1 else tensor

    return _mapped(threat, selected)


def _mapped(threat: ThreatModel, change: Callable[[str, Tensor], Tensor]) -> ThreatModel:
    changed: dict[str, Any] = {}
    for name, value in vars(threat).items():
        old, structure = optree.tree_flatten(value)
        new = [change(name, leaf) if isinstance(leaf, Tensor) else leaf for leaf in old]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            changed[name] = optree.tree_unflatten(structure, new)
    return altered(threat, **changed) if changed else threat


def check_threat(threat: ThreatModel, x: Tensor) -> None:
    """Refuse a threat model whose methods disagree, as no attack could then succeed."""
    far = x + 10 * random.normal(random.key(0, x.device), x.shape)
    name, z = f"The threat model {threat.norm}", threat.project(far, x)
    if z.shape != x.shape or threat.ascend(far).shape != x.shape:
        raise InputError(f"{name} must keep the shape of the images in project and in ascend.")
    if threat.size(z - x).shape != x.shape[:1]:
        raise InputError(f"{name} must give a size for each image.")
    if not _in_box(threat, z).all():
        raise InputError(f"{name} projects outside its box. End project with self.clamp_to_box.")
    if not _in_ball(threat, z - x).all():
        raise InputError(
            f"{name} projects to a perturbation of size {float(threat.size(z - x).max()):.6g}, "
            "which is past its radius. Its methods project and size must agree."
        )


def confined(threat: ThreatModel, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Points that are strictly allowed, their sizes, and which were allowed but for rounding.

    The others are replaced by the clean images.
    """
    allowed = _in_ball(threat, z - x) & _in_box(threat, z)
    z = threat.clamp_to_box(pick(allowed, z, x))
    z = pick(threat.relative_size(z - x) > _EXCESS, threat.project(z, x), settle(threat, z, x))
    if not isinstance(threat, (Linf, L2, L1)):  # Its size may not shrink with the perturbation.
        z = pick(threat.relative_size(z - x) > 1, threat.project(z, x), z)
        return z, threat.size(z - x).double(), allowed
    delta = z.double() - x.double()
    share = threat.relative_size(delta)
    exact = x + delta / wide(share.clamp(min=1), x) * (1 - 1e-12)
    rounded = exact.float()
    too_far = (rounded.double() - x).abs() > (exact - x).abs()
    z = pick(share <= 1, z, torch.where(too_far, rounded.nextafter(x), rounded))
    return z, threat.size(z.double() - x.double()), allowed


def _in_ball(threat: ThreatModel, delta: Tensor) -> Tensor:
    return threat.relative_size(torch.nn.functional.softshrink(delta, 1e-6)) <= _EXCESS


def _in_box(threat: ThreatModel, z: Tensor) -> Tensor:
    return ((threat.clamp_to_box(z) - z).abs() <= SLACK).flatten(1).all(1)
