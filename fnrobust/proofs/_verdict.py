"""What is known of one image."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import Tensor


class Verdict(NamedTuple):
    """An image is proved, or has an adversarial image, or is undecided if both fields are None.

    Attributes:
        proved_by: The first method that gave a proof.
        adversarial: An image (C×H×W) within the threat model that the traced graph gets wrong.
    """

    proved_by: Literal["crown", "slopes", "branching"] | None = None
    adversarial: Tensor | None = None

    @property
    def proved(self) -> bool:
        return self.proved_by is not None
