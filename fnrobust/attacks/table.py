"""The attacks that an evaluation can run by name. `--suite` and its help follow this table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..searches import Search
from ..threats import ThreatModel
from ._anneal import SLOW, WIDE, anneal_for_evaluation
from ._apgd import apgd_for_evaluation
from ._fab import fab_for_evaluation, nearest_by_fab
from ._greedy import greedy_for_evaluation
from ._nearest import nearest_for_evaluation
from ._pgd import pgd_for_evaluation
from ._square import square_for_evaluation
from .budget import Budget


class AttackKind(NamedTuple):
    """A row of `ATTACKS`.

    Attributes:
        summary: What it is, for the help.
        title: What papers call it. By default its name in capitals.
        search: From a threat model and a budget to its search. None for the user's own attack.
        family: "gradient" if it follows a loss's gradient, "boundary" if it seeks the nearest
            point of positive margin, or "random" if it uses no gradient.
        loss: What it maximises, unless a stage says otherwise.
        steps: Its iterations, by default.
        restarts: Its runs for each target, by default.
        targets: How many of the goal's targets it aims at, by default.
        detail: What a report adds to its budget.
        large_radii: Whether it has the schedule of that name.
        softens: Whether its moves ask for softened gradients.
        minimal: Whether it seeks the nearest point that fools, at any radius.
    """

    summary: str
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
    title: str = ""


_APGD = AttackKind("", search=apgd_for_evaluation, large_radii=True)
_ANNEAL = AttackKind("", softens=True, loss="margin", targets=9)
_FAB = AttackKind("", search=fab_for_evaluation, family="boundary", loss="margin")

ATTACKS = {
    "pgd": AttackKind(
        "Projected gradient steps of a fixed size",
        search=pgd_for_evaluation,
        steps=50,
        detail="step ε/4",
    ),
    "apgd-ce": _APGD._replace(summary="APGD on the cross-entropy", restarts=5),
    "apgd-dlr": _APGD._replace(summary="APGD on the DLR loss", loss="dlr", restarts=5),
    "apgd-t": _APGD._replace(summary="APGD at each likely class", loss="dlr", targets=9),
    "anneal": _ANNEAL._replace(
        summary="Gradient steps at each likely class, with noise and a softening that fade",
        search=partial(anneal_for_evaluation, SLOW),
        title="Annealing",
    ),
    "anneal-wide": _ANNEAL._replace(
        summary="Annealing with a wider softening, for a model that is flat within the ball",
        search=partial(anneal_for_evaluation, WIDE),
        title="Wide annealing",
    ),
    "fab": _FAB._replace(summary="A search for the nearest decision boundary", restarts=5),
    "fab-t": _FAB._replace(summary="FAB at each likely class", targets=9),
    "greedy": AttackKind(
        "For l0 and patch: the pixels whose gradients promise most, at each likely class",
        search=greedy_for_evaluation,
        title="Greedy attack",
        loss="margin",
        targets=9,
    ),
    "square": AttackKind(
        "Random search with no gradients",
        search=square_for_evaluation,
        title="Square",
        family="random",
        loss="margin",
        steps=5000,
    ),
}
"""The attacks that an evaluation can run, by name."""

NEAREST = AttackKind(
    "A search for each minimum radius",
    search=nearest_for_evaluation,
    loss="margin",
    softens=True,
    minimal=True,
)
"""It has no name in `ATTACKS`, as it does not keep to the threat model's radius."""


def attack_title(name: str) -> str:
    """Such as "APGD-T" or "Square". An attack of the user's own keeps its name."""
    if name not in ATTACKS:
        return name
    return ATTACKS[name].title or name.upper()


NEAREST_BY_FAB = _FAB._replace(search=nearest_by_fab, minimal=True)
"""FAB, as a second opinion on each minimum radius."""
