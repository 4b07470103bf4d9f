"""The threat models that have names. Configurations, flags and help follow from this table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import InputError, choose
from ..tree import Scalar
from ._l0 import l0
from ._norms import l1, l2, linf
from ._patch import patch
from ._threat_model import ThreatModel

_SMALL_SIDE = 64  # The longest side of a small image.


class ThreatKind(NamedTuple):
    """A row of `THREAT_MODELS`.

    Attributes:
        build: From a radius, which may be a tensor, to the threat model.
        summary: What it allows, for the help.
        radii: The usual radius for small grey images, small colour images and large images.
        useless: The radius from which any image is allowed.
        whole: Whether the radius counts pixels.
    """

    build: Callable[[Scalar], ThreatModel]
    summary: str
    radii: tuple[float, float, float]
    useless: float = math.inf
    whole: bool = False

    def usual_radius(self, channels: int, size: Sequence[int]) -> float:
        """The radius that papers use for images of this kind."""
        grey, colour, large = self.radii
        if max(size) > _SMALL_SIDE:
            return large
        return colour if channels > 1 else grey


THREAT_MODELS = {
    "linf": ThreatKind(
        linf, "No pixel changes by more than eps", (0.1, 8 / 255, 4 / 255), useless=1
    ),
    "l2": ThreatKind(l2, "The change has Euclidean length at most eps", (1.0, 0.5, 2.0)),
    "l1": ThreatKind(l1, "The pixels' absolute changes sum to at most eps", (10.0, 12.0, 75.0)),
    "l0": ThreatKind(l0, "At most eps pixels change", (10.0, 10.0, 100.0), whole=True),
    "patch": ThreatKind(patch, "One square of side eps changes", (5.0, 5.0, 32.0), whole=True),
}
"""The threat models by name."""


def threat_model(norm: str, eps: str | float) -> ThreatModel:
    """The threat model that a user named, such as `threat_model("linf", "8/255")`."""
    kind, radius = choose("norm", norm, THREAT_MODELS), parse_number(eps)
    if radius >= kind.useless:
        raise InputError(
            f"eps is {eps}, but pixels lie in [0, 1], so under {norm.lower()} that allows any "
            f"image. Did you mean {radius:g}/255?"
        )
    if kind.whole and radius % 1:
        raise InputError(
            f"Under {norm.lower()} eps counts pixels, so {eps} must be a whole number."
        )
    return kind.build(radius)


def parse_number(text: str | float) -> float:
    """A finite number, written as a decimal (`0.031`) or as a fraction (`8/255`)."""
    above, slash, below = str(text).partition("/")
    try:
        number = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{text!r} is not a number. Write a decimal or a fraction, like 8/255.")
    return number
