"""One call that runs a suite on a model."""

from collections.abc import Callable, Sequence
from os import PathLike

from torch import Tensor

from ..goals import MISCLASSIFICATION, Goal
from ..parallel import World
from ..threats import ThreatModel
from .engine.engine import measure
from .engine.options import Options
from .inputs.examples import Examples
from .inputs.outputs import Logits
from .measurements.curve import Curve
from .measurements.minimum import MinimumRadii
from .measurements.robustness import Robustness
from .result import Progress, Result
from .suites.suite import Choice


def evaluate(
    model: Logits,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    suite: Choice = "standard",
    *,
    goal: Goal = MISCLASSIFICATION,
    bits: int | None = None,
    radii: Sequence[float] = (),
    budget: float = 1.0,
    minimum: bool = False,
    flip: bool = False,
    individual: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "float32",
    compile: bool | None = None,
    keep_images: int | None = None,
    state: str | PathLike[str] | None = None,
    cache: str | PathLike[str] | None = None,
    code: Sequence[str] = (),
    world: World | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Attack a model, and count the examples that withstand every attack.

    This is `measure` with one measurement. The keywords that are not described here are those of
    `Robustness` and of `Options`.

    Args:
        model: A module or a function, from images to logits.
        x: Images, as floats in the threat model's box or as uint8. They may stay on the CPU, or
            on disk: anything will do that has a `shape` and gives the images of some rows, such
            as `data.LazyImages` or a memory-mapped array.
        y: Their class numbers, or the labels that the goal takes.
        suite: A name from `SUITES`, or a list of suites, attacks and stages.
        radii: More radii, for `Result.curve`. What falls at one is not attacked at a larger.
        minimum: First seek each example's minimum radius, whatever the threat model's own. With
            the suite "clean", that search runs alone.
    """
    kind = MinimumRadii if minimum else Robustness
    robustness = kind(threat, suite, goal=goal, bits=bits, budget=budget, individual=individual)
    options = Options(
        seed=seed,
        flip=flip,
        batch_size=batch_size,
        precision=precision,
        compile=compile,
        keep_images=keep_images,
        state=state,
        cache=cache,
        code=code,
        world=world,
        progress=progress,
    )
    measurement = Curve(robustness, radii) if len(radii) else robustness
    (result,) = measure(model, Examples(x, y), [measurement], options)
    return result
