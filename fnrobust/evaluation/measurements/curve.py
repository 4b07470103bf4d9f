"""Robust accuracy at several radii."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...goals import Reads
from ..engine.engine import Engine, Measurement
from ..engine.options import Options
from ..inputs.examples import Examples
from ..inputs.threats import largest_radius
from ..result import Result
from .robustness import Robustness


@dataclass(frozen=True)
class Curve(Measurement[Result]):
    """A measurement of robustness, at more radii than its own.

    What falls at one radius is not attacked at a larger. The result is that at its own radius,
    and has all of them as its `curve`.
    """

    robustness: Robustness
    radii: Sequence[float]

    @property
    def name(self) -> str:
        return self.robustness.name

    @property
    def reads(self) -> Reads:
        return self.robustness.reads

    def check(self, examples: Examples, options: Options) -> None:
        self.robustness.check_at(self.radii, examples)

    def run(self, engine: Engine) -> Result:
        results = self.robustness.run_at(self.radii, engine)
        if len(results) == 1:
            return results[0]
        radius = largest_radius(self.robustness.threat)
        own = next(result for result in results if result.radius == radius)
        return replace(own, curve=tuple(results))
