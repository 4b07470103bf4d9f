"""The smallest perturbation that breaks each example."""

import math
from dataclasses import dataclass, replace

import torch

from ...errors import InputError
from ..engine.engine import Engine
from ..result import Result
from ..suites.cascade import Cascade
from ..suites.named import with_minimum
from ..suites.suite import Choice, Suite
from .robustness import Robustness


@dataclass(frozen=True)
class MinimumRadii(Robustness):
    """Seek each example's minimum radius, whatever the threat model's own.

    The result has `minimum_radii`. Its robust examples are those whose radius is past the threat
    model's. A `suite` then attacks those too, and whatever it finds lowers their radii.
    """

    suite: Choice = "clean"

    def _chosen_suite(self) -> Suite:
        return with_minimum(super()._chosen_suite())

    def _suite_for(self, engine: Engine) -> Suite:
        if engine.model.randomised:
            raise InputError(
                "The model is randomised, and at a minimum radius its vote is too close to call. "
                "For a curve, give --radii in place of --minimum."
            )
        return self._chosen_suite()

    def _completed(self, result: Result, last: Cascade) -> Result:
        radii = torch.where(result.attacked, math.inf, 0.0).double()
        radii[list(last.nearest)] = radii.new_tensor([find.norm for find in last.nearest.values()])
        return replace(result, minimum_radii=radii, nearest=last.context.store.images(last.nearest))
