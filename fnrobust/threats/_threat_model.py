"""The protocol of threat models: the points that an attacker may choose, and how to move."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..rows import TINY, broadcast_setting, per_row, row_keys, row_max, where_rows
from ..searches import Search
from ..tree import Scalar
from ..tree.types import Key
from ._square import corner_search, mass_search

Region = tuple[Tensor, ...]
Box = tuple[Scalar, Scalar]
Threat = TypeVar("Threat", bound="ThreatModel")

UNIT = (0.0, 1.0)
"""The usual box."""

SLACK = 1e-5
"""How far outside the box a pixel may lie, as rounding leaves it after resizing or unscaling."""


@dataclass(frozen=True)
class ThreatModel(ABC):
    """The images that an attacker may put in place of a clean one.

    `linf`, `l2`, `l1`, `l0` and `patch` build the usual ones. For another, write a subclass with
    `project`, `ascend` and `size`, which is enough for FGSM, PGD and APGD. FAB also needs
    `dual_size` and `shortest`, Square needs `order` or `random_search`, and the greedy attack needs
    `best_positions`. Every method takes a batch, N×…, treats each example by itself, and must not
    read a tensor's values on the host.

    Attributes:
        eps: The radius. It is a number, or a tensor with one value (0-d), a value for each
            example (N), or a value for each channel or pixel (such as C×1×1 or N×C×H×W).
        box: The lowest and the highest value of a pixel. Each is a number, or a tensor with a
            value for each channel (C) or pixel.
        norm: The name that reports give it. By default it is the class's name.
        order: Set this to 1, 2 or `math.inf` if `size` is that norm.
    """

    eps: Scalar
    box: Box = field(default=UNIT, kw_only=True)
    norm: ClassVar[str]
    order: ClassVar[float] = math.nan

    @abstractmethod
    def project(self, z: Tensor, x: Tensor) -> Tensor:
        """An allowed point for the clean images `x` that is near `z`, and `z` if that is one."""
        return self.project_onto(z, self.region_of(x))

    @abstractmethod
    def ascend(self, grad: Tensor) -> Tensor:
        """A direction of unit size in which a function with this gradient rises steeply."""

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """The size of each perturbation (N). For an allowed one it is at most the radius."""

    def sample(self, key: Key, x: Tensor) -> Tensor:
        """A random allowed point near `x`, from one key or one for each example."""
        return self.project(x + self.noise_like(key, x), x)

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        """A random perturbation of mean zero that ignores the box.

        By default it has a Gaussian direction and the radius as its size.
        """
        draws = random.normal(row_keys(key, x), x.shape[1:]).to(x.dtype)
        return draws * (self.radius_for(x) / per_row(self.size(draws), x))

    def radius_for(self, x: Tensor) -> Scalar:
        """`eps`, shaped to broadcast against the batch `x`."""
        return broadcast_setting(self.eps, x, "eps")

    def relative_size(self, delta: Tensor) -> Tensor:
        """The size of each perturbation as a share of its radius (N), so 1 on the surface."""
        radius = self.radius_for(delta)
        if isinstance(radius, Tensor) and radius.ndim:
            if math.prod(radius.shape[1:]) > 1:
                return self.size(delta / (radius + 1e-30))
            radius = radius.flatten()
        return self.size(delta) / (radius + 1e-30)

    def clamp_to_box(self, z: Tensor) -> Tensor:
        """`z` with every pixel brought into the box."""
        low, high = box_bounds(self, z)
        return z.clamp(low, high)

    def with_radius(self: Threat, eps: Scalar) -> Threat:
        """The same threat model with another radius."""
        return copy_with(self, eps=eps)

    @property
    def sparse(self) -> bool:
        """Whether good perturbations change few pixels. APGD then takes its sparse steps."""
        return self.order == 1

    @property
    def chooses_positions(self) -> bool:
        """Whether it defines `best_positions`. The suites then run the greedy attack."""
        return defines(self, "best_positions")

    @property
    def finds_boundaries(self) -> bool:
        """Whether it defines `dual_size` and `shortest`, so that FAB can run."""
        return defines(self, "dual_size") and defines(self, "shortest")

    def region_of(self, x: Tensor) -> Region:
        """For speed: what `project_onto` needs to know of `x`, with a row for each example."""
        return (x,)

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        """For speed: `project`, given what `region_of` worked out once for all iterations."""
        return self.project(z, region[0])

    def stretch(self, delta: Tensor, x: Tensor) -> Tensor:
        """The allowed point that lies as far from `x` in the direction `delta` as it may."""
        return self.project(x + delta / per_row(self.relative_size(delta) + TINY, x), x)

    def dual_size(self, grad: Tensor) -> Tensor:
        """For FAB: how far a linear function with this gradient rises over the unit ball (N)."""
        raise lacking(self, "FAB", "the methods dual_size and shortest")

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        """For FAB: the m of least size with 0 ≤ m ≤ room and Σ weight·m = gap, if there is one."""
        raise lacking(self, "FAB", "the methods dual_size and shortest")

    def best_positions(self, worth: Tensor) -> Tensor:
        """For the greedy attack, if some positions may take any colour: which ones to change.

        It is the mask (N×1×H×W) of the allowed positions whose `worth` has the largest sum.
        """
        raise lacking(self, "The greedy attack", "the method best_positions")

    def random_search(self, like: Tensor, areas: Sequence[float]) -> Search:
        """For Square: a search without gradients, for images with the shape and type of `like`.

        Each query changes the share of the image that `areas` gives for it.
        """
        if self.order == math.inf:
            return corner_search(self, like, areas)
        if self.order in (1, 2):
            return mass_search(self, self.order, like, areas)
        raise lacking(self, "Square", "an order of 1, 2 or math.inf, or the method random_search")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls, "norm"):
            cls.norm = cls.__name__.lower()
        for name, method in _consistent_projections(cls).items():
            setattr(cls, name, method)


def _consistent_projections(cls: type[ThreatModel]) -> dict[str, Any]:
    """The methods to replace, so that `project` and its quick forms agree in a subclass.

    Whichever of `project` and `project_onto` was overridden last says what is allowed. Otherwise a
    parent's `project_onto` would ignore a child's `project`, and attacks would leave its set.
    """
    methods: dict[str, Any] = {}
    plain, quick = _depth(cls, "project"), _depth(cls, "project_onto")
    if plain < quick:
        methods["region_of"] = ThreatModel.region_of
        methods["project_onto"] = ThreatModel.project_onto
    elif quick < plain:
        methods["project"] = lambda self, z, x: cls.project_onto(self, z, cls.region_of(self, x))
    if methods and "stretch" not in vars(cls):
        methods["stretch"] = ThreatModel.stretch
    return methods


def _depth(cls: type, name: str) -> int:
    """How far up the method resolution order a name is defined."""
    return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))


def defines(threat: ThreatModel, method: str) -> bool:
    """Whether a threat model has its own version of an optional method."""
    return getattr(type(threat), method, None) is not getattr(ThreatModel, method)


def lacking(threat: ThreatModel, attack: str, needs: str) -> InputError:
    """The refusal of an attack that needs more than a threat model has."""
    return InputError(
        f"{attack} cannot run under the threat model {threat.norm}, which would need {needs}. "
        "FGSM, PGD and APGD run under any, and so do the suites pgd, short and rand."
    )


def copy_with(threat: Threat, **values: Any) -> Threat:
    """A copy with other attributes, whatever arguments its class takes."""
    other = copy.copy(threat)
    vars(other).update(values)
    if hasattr(other, "__post_init__"):
        other.__post_init__()
    return other


def box_bounds(threat: ThreatModel, x: Tensor) -> tuple[Any, Any]:
    """The ends of the box: two numbers, or two tensors that broadcast against `x`."""
    if not any(isinstance(end, Tensor) for end in threat.box):
        return threat.box

    def shaped(end: Scalar) -> Tensor:
        values = torch.as_tensor(end, dtype=x.dtype, device=x.device)
        for_each_channel = values.ndim == 1
        return values.view(-1, *[1] * (x.ndim - 2)) if for_each_channel else values

    return shaped(threat.box[0]), shaped(threat.box[1])


def widest_radius(threat: ThreatModel, x: Tensor) -> Tensor:
    """The radius that allows every image in the box, for each example (N)."""
    low, high = box_bounds(threat, x)
    return threat.size(torch.zeros_like(x) + (high - low))


def project_if_outside(threat: ThreatModel, z: Tensor, x: Tensor) -> Tensor:
    """`z` projected, except where that would change it by no more than rounding."""
    projected = threat.project(z, x)
    rounding = 2e-3 * row_max((z - x).abs()) + 1e-6
    outside = row_max((projected - z).abs()) > rounding
    return where_rows(outside.flatten(), projected, z)


def check_box(threat: ThreatModel, x: Tensor) -> None:
    """Refuse images that hold NaN, or lie outside the box by more than rounding."""
    x = x.detach()
    if x.numel() and not float((threat.clamp_to_box(x) - x).abs().max()) <= SLACK:
        raise outside_box(threat, float(x.min()), float(x.max()))


def outside_box(threat: ThreatModel, low: float, high: float) -> InputError:
    """The refusal of images whose pixels run from `low` to `high`."""
    numeric = all(isinstance(end, (int, float)) for end in threat.box)
    box = "[{:g}, {:g}]".format(*threat.box) if numeric else "the threat model's box"
    return InputError(
        f"Images must lie in {box}, but these range from {low:.6g} to {high:.6g}. Normalise inside "
        "the model, so that the radius is in pixels, or give the threat model another box."
    )
