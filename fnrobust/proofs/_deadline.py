"""The time by which work must end."""

from __future__ import annotations

import time
from typing import NamedTuple


class Deadline(NamedTuple):
    moment: float

    @staticmethod
    def after(seconds: float) -> Deadline:
        return Deadline(time.monotonic() + seconds)

    def seconds_left(self) -> float:
        return max(self.moment - time.monotonic(), 0.0)

    def has_passed(self) -> bool:
        return self.seconds_left() == 0
