"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from typing import NamedTuple

from ..searches import can_soften


class Softened(NamedTuple):
    width: float

    def __call__(self, score, z):
        return score.replace(soften=True).read_raw(z, True, self.width)
