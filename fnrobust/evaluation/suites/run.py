"""Running a suite at each of some radii."""

from collections.abc import Callable, Sequence

from ...threats import ThreatModel
from ..result import Progress
from ..search.context import Context
from .cascade import Cascade
from .follow_up import follow_up
from .suite import Suite


def run_suite(
    context: Context,
    suite: Suite,
    threats: Sequence[ThreatModel],
    individual: bool,
    progress: Callable[[Progress], None],
) -> list[Cascade]:
    """A cascade for each threat model. Their radii must rise, as each inherits the last's finds."""
    cascades: list[Cascade] = []
    for threat in threats:
        earlier = cascades[-1] if cascades else None
        cascade = Cascade(context, threat, earlier, individual, progress)
        for kind, plans in suite.parts:
            kind.run(cascade, plans)
        follow_up(cascade, suite)
        cascades.append(cascade)
    return cascades
