"""Attacks whose count is not the last word, as in the checklist and before branching."""

from dataclasses import dataclass
from typing import Any

from ..suites.suite import Suite
from .robustness import Robustness


@dataclass(frozen=True)
class Unaided(Robustness):
    """Attacks that run even with no gradient, and to which none is added when they do badly."""

    def _chosen_suite(self) -> Suite:
        return super()._chosen_suite()._replace(followed_up=False)

    def _check_gradients(self, *arguments: Any) -> None:
        return None
