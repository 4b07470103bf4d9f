"""The images of a report: the adversarial one of each example, or else the clean one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..evaluation import Result
from ..evaluation.inputs.examples import Examples
from .page import as_floats

_COPIED_BYTES = 2**28
_ROWS_AT_ONCE = 64


class AttackedImages(NamedTuple):
    """Clean images, which may be the caller's own or read on demand, and what replaces some.

    Attributes:
        evaluated: The result whose hash shows whether the clean images have changed since.
    """

    clean: Any
    adversarial: Mapping[int, Tensor]
    evaluated: Result | None = None

    def parts(self) -> Iterator[Tensor]:
        """All the rows in float32, a few at a time."""
        self._check_unchanged()
        for start in range(0, self.clean.shape[0], _ROWS_AT_ONCE):
            rows = as_floats(self.clean[start : start + _ROWS_AT_ONCE])
            for i in range(len(rows)):
                if start + i in self.adversarial:
                    rows[i] = self.adversarial[start + i]
            yield rows

    def whole(self) -> Tensor:
        x = torch.empty(tuple(self.clean.shape), dtype=torch.float32)
        for part, rows in zip(x.split(_ROWS_AT_ONCE), self.parts(), strict=True):
            part.copy_(rows)
        return x

    def _check_unchanged(self) -> None:
        result = self.evaluated
        if result is None:
            return
        changed = InputError(
            "The images have changed since they were evaluated, and were too large for the report "
            "to copy. Take x_adv, or save it, before you change them."
        )
        try:
            now = Examples(self.clean, result.labels, result.threat).hash
        except InputError as error:
            raise changed from error
        if now != result.data_hash:
            raise changed


def attacked_images(x: Any, result: Result) -> AttackedImages:
    """The images of a result on `x`. A small tensor is copied, as the caller may change it."""
    adversarial = result.nearest if result.suite == "minimum" else result.adversarial
    if isinstance(x, Tensor) and x.nbytes <= _COPIED_BYTES:
        return AttackedImages(x.detach().to("cpu", copy=True), adversarial)
    return AttackedImages(x, adversarial, result)
