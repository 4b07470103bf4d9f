"""The attacks that have names. The suites, `--suite` and the help follow from this table."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import NamedTuple

from ..searches import Attack, Search
from ..threats import ThreatModel
from ._anneal import anneal_for_evaluation
from ._apgd import apgd_for_evaluation, apgd_for_training
from ._fab import fab_for_evaluation
from ._greedy import greedy_for_evaluation
from ._nearest import nearest_for_evaluation
from ._pgd import fgsm_for_training, n_fgsm, pgd_for_evaluation, pgd_for_training
from ._square import square_for_evaluation, square_for_training
from .budget import Budget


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
        softens: Whether its moves ask for softened gradients.
        minimal: Whether it seeks the nearest point that fools, at any radius.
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
    softens: bool = False
    minimal: bool = False
    bounded: bool = True

    @property
    def options(self) -> dict[str, object]:
        """The keywords of `train`, with their defaults."""
        found = inspect.signature(self.train).parameters.values() if self.train else ()
        return {each.name: each.default for each in found if each.kind == each.KEYWORD_ONLY}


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
        softens=True,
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

NEAREST = AttackKind(
    "A search for each minimum radius",
    search=nearest_for_evaluation,
    loss="margin",
    softens=True,
    minimal=True,
)
"""It has no name in `ATTACKS`, as it does not keep to the threat model's radius."""
