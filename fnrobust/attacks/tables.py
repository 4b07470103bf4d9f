"""The threat models and attacks that have names.

Configurations, flags, help and suites all follow from these tables.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import InputError, choose
from ..tree import Scalar
from ._apgd import apgd_for_evaluation, apgd_for_training
from ._fab import fab_for_evaluation
from ._greedy import greedy_for_evaluation
from ._losses import cross_entropy, dlr, margin
from ._norms import l1, l2, linf
from ._pgd import fgsm_for_training, n_fgsm, pgd_for_evaluation, pgd_for_training
from ._square import square_for_evaluation, square_for_training
from .anneal import anneal_for_evaluation
from .call import Attack
from .pixels import l0, patch
from .score import Loss
from .search import Budget, Search
from .threat import ThreatModel

_SMALL_SIDE = 64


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
        return self.radii[2 if max(size) > _SMALL_SIDE else channels > 1]


class AttackKind(NamedTuple):
    """A row of `ATTACKS`.

    Attributes:
        summary: What it is, for the help.
        train: From a threat model to an attack for training or validation, or None if it is not
            for those. Its keywords are the options of a configuration's `attack` section.
        search: From a threat model and a budget to a search for evaluation, or None.
        family: "gradient" if it follows a loss's gradient, "boundary" if it seeks the nearest
            point of positive margin, or "random" if it uses no gradient.
        loss: What it maximises in evaluation, unless a stage says otherwise.
        steps: Its iterations in evaluation, by default.
        restarts: Its runs for each target in evaluation, by default.
        targets: How many wrong classes it aims at in evaluation, by default.
        detail: What a report adds to its budget.
        large_radii: Whether it has the schedule of that name.
        bounded: Whether it keeps to the threat model. If not, it is for training alone.
    """

    summary: str
    train: Callable[..., Attack] | None = None
    search: Callable[[ThreatModel, Budget], Search] | None = None
    family: str = "gradient"
    loss: str = "ce"
    steps: int = 100
    restarts: int = 1
    targets: int = 0
    detail: str = ""
    large_radii: bool = False
    bounded: bool = True

    @property
    def options(self) -> dict[str, object]:
        """The keywords of `train`, with their defaults."""
        found = inspect.signature(self.train).parameters.values() if self.train else ()
        return {each.name: each.default for each in found if each.kind == each.KEYWORD_ONLY}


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

LOSSES: dict[str, Loss] = {"ce": cross_entropy, "dlr": dlr, "margin": margin}
"""The losses that an attack can maximise, by name."""

_APGD = AttackKind("", search=apgd_for_evaluation, large_radii=True)
_FAB = AttackKind("", search=fab_for_evaluation, family="boundary", loss="margin")

ATTACKS = {
    "fgsm": AttackKind("One gradient step", fgsm_for_training),
    "n-fgsm": AttackKind("One step from strong noise, not projected", n_fgsm, bounded=False),
    "pgd": AttackKind(
        "Projected gradient steps of a fixed size",
        pgd_for_training,
        pgd_for_evaluation,
        steps=50,
        detail="step ε/4",
    ),
    "apgd": AttackKind("PGD that sets its own step size", apgd_for_training),
    "apgd-ce": _APGD._replace(summary="APGD on the cross-entropy", restarts=5),
    "apgd-dlr": _APGD._replace(summary="APGD on the DLR loss", loss="dlr", restarts=5),
    "apgd-t": _APGD._replace(summary="APGD at each likely class", loss="dlr", targets=9),
    "anneal": AttackKind(
        "Gradient steps at each likely class, with noise and a softening that fade",
        search=anneal_for_evaluation,
        loss="margin",
        targets=9,
    ),
    "fab": _FAB._replace(summary="A search for the nearest decision boundary", restarts=5),
    "fab-t": _FAB._replace(summary="FAB at each likely class", targets=9),
    "greedy": AttackKind(
        "For l0 and patch: the pixels whose gradients promise most, at each likely class",
        search=greedy_for_evaluation,
        loss="margin",
        targets=9,
    ),
    "square": AttackKind(
        "Random search with no gradients",
        square_for_training,
        square_for_evaluation,
        family="random",
        loss="margin",
        steps=5000,
    ),
}
"""The attacks by name, for training and for evaluation."""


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
