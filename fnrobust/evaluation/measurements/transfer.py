"""Transfer: a suite's attacks run on another model, and only their results meet this one.

A point that has only just crossed the source's boundary transfers badly. So a run never stops
early, and offers its point of highest loss. For the same reason FAB and Square are left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...attacks.table import attack_title
from ...errors import InputError
from ..engine.engine import INSPECTED_IMAGES, Engine
from ..engine.identity import content_digest
from ..engine.options import Options
from ..inputs.other_model import OtherModel
from ..inputs.outputs import Logits
from ..search.turning import plan_on
from ..suites.named import SUITES, suite_of
from ..suites.suite import Suite
from .robustness import Robustness


@dataclass(frozen=True, kw_only=True)
class Transfer(Robustness):
    """Run a suite's gradient attacks, and your own, on another model. Count what fools this one.

    Attributes:
        source: The module or function that is attacked.
        source_name: What the title calls it.
        source_size: The height and width to which images are resized for it.
        source_order: Where it has each of this model's classes, if not in the same place.
        source_code: Digests of anything behind it that must not change before resuming.
    """

    source: Logits = field(repr=False)
    source_name: str = "another model"
    source_size: tuple[int, int] | None = None
    source_order: Sequence[int] | None = None
    source_code: Sequence[str] = ()

    def _chosen_suite(self) -> Suite:
        suite = super()._chosen_suite()
        plans = []
        for place, (kind, given) in enumerate(suite.parts):
            if place in suite.adaptive:  # It would choose its runs by asking the model itself.
                given = suite_of("short", self.threat).plans
            kept = [plan for plan in given if plan.own or plan.kind.family == "gradient"]
            if given and not kept:
                what = given[0].name if len(given) == 1 else kind.title
                raise InputError(f"{what} stops at the boundary, so it is no attack for transfer.")
            plans += kept
        names = ", ".join(dict.fromkeys(attack_title(plan.name) for plan in plans))
        title = f"Transfer from {self.source_name} ({names})"
        return Suite(suite.name, title, False, [(SUITES["short"], plans)], [])

    def _suite_for(self, engine: Engine) -> Suite:
        other = OtherModel(self.source, size=self.source_size, order=self.source_order)
        with engine.world.together():
            x = engine.examples.first(INSPECTED_IMAGES, engine.world.device)
            role = "source of the transfer"
            source = other.as_logits(x, engine.model.classes, role=role, quick=True)
        suite = self._chosen_suite()
        plans = [plan_on(source, plan) for plan in suite.plans]
        return suite._replace(parts=[(SUITES["short"], plans)])

    def _code(self, options: Options) -> list[str]:
        return [*super()._code(options), content_digest(self.source), *self.source_code]
