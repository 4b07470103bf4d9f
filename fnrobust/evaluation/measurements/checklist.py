"""The checks that a reviewer asks of a robustness figure (Carlini et al. 2019).

Each sets another attack against one reference that follows the gradients. If they guide it well,
nothing cheaper or blinder breaks the images that it leaves, and with no bound it leaves none.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...goals import Goal, Reads
from ...report.caveats import Caveat
from ...report.judgements import Check
from ...rows import finite_part, where_rows
from ...searches import Attack, ModelScore, Score
from ...threats import ThreatModel, widest_radius
from ...words import counted
from ..engine.engine import Engine, Measurement
from ..engine.options import Options
from ..inputs.examples import Examples
from ..inputs.threats import for_first, largest_radius
from ..result import Result
from ..search.gradients import can_search_at_random, widespread
from ..search.stages import Stage
from ..suites.checks import beyond_chance
from ._unaided import Unaided
from .curve import Curve
from .robustness import Robustness
from .transfer import Transfer
from .union import Union

STEPS = 100
QUERIES = 1000
DRAWS = 100
_TARGETS = 3
_ALIKE = 0.5  # The least cosine between two gradients of one image.

_CLAIMS = {
    "vanishing": "Gradients do not vanish",
    "stochastic": "Gradients are not mostly noise",
    "unbounded": "An unbounded attack breaks every image",
    "radius": "A larger radius does no worse",
    "one_step": "Many steps do no worse than one",
    "more_steps": "Twice the steps find little more",
    "queries": "Queries do no better than gradients",
    "noise": "Random noise does no better than gradients",
    "transfer": "Transfer does no better than gradients",
}


@dataclass(frozen=True)
class Checklist(Measurement[Result]):
    """A measurement of robustness, followed by the checks for masked gradients.

    The result is that of `attack`, with its `checks`, and with a warning if any failed. A union is
    checked under each threat model. Transfer is checked only if `attack` is a `Transfer`.
    """

    attack: Robustness | Curve | Union

    @property
    def reads(self) -> Reads:
        return self.attack.reads

    def check(self, examples: Examples, options: Options) -> None:
        self.attack.check(examples, options)
        for member in self._members().values():
            if member.threat.chooses_positions:
                raise InputError(
                    f"The checklist tests steps along the gradient, but under {member.threat.norm} "
                    "attacks choose pixels. Use it under linf, l2 or l1."
                )
            if not largest_radius(member.threat):
                raise InputError("The checklist needs a radius above 0.")

    def run(self, engine: Engine) -> Result:
        if engine.model.outputs.fault:
            raise InputError(f"The checklist needs logits. {engine.model.outputs.fault}")
        result = engine.run(self.attack)
        checks: list[Check] = []
        broken = torch.zeros_like(result.correct)
        for name, member in self._members().items():
            trials = _Trials(engine, member, result if name is None else result.members[name])
            checks += [check.model_copy(update={"threat": name}) for check in trials.checks()]
            broken |= trials.broken
        warnings = _warnings(checks, int((result.robust & broken).sum()), result.n)
        return replace(result, checks=tuple(checks), warnings=(*result.warnings, *warnings))

    def _members(self) -> Mapping[Any, Robustness]:
        """The members of a union by name, or else the one measurement under None."""
        if isinstance(self.attack, Union):
            return self.attack.members
        return {None: self.attack.robustness if isinstance(self.attack, Curve) else self.attack}


def _warnings(checks: list[Check], missed: int, n: int) -> Iterator[Caveat]:
    failed = dict.fromkeys(check.name for check in checks if check.passed is False)
    if failed:
        yield Caveat(
            "checklist_failed",
            f"The checklist failed ({', '.join(failed)}), so gradients are a poor guide to this "
            "model. The true robustness may be far lower.",
        )
    if beyond_chance(missed, n):
        yield Caveat(
            "weak_suite",
            f"The attacks of the checklist broke {counted(missed, 'image')} that this figure "
            "counts as robust. Use a stronger suite.",
        )


@dataclass(frozen=True)
class _Trial(Unaided):
    @property
    def name(self) -> str:
        return "checklist"


class _Trials:
    """Runs the checks under one threat model.

    Attributes:
        broken: Whether any attack so far broke each example within the radius.
    """

    def __init__(self, engine: Engine, measured: Robustness, result: Result) -> None:
        self._engine = replace(engine, options=replace(engine.options, keep_images=0))
        self._measured = measured
        self._result = result
        self._threat = measured.threat
        self.broken = torch.zeros_like(result.correct)

    def checks(self) -> Iterator[Check]:
        goal, correct = self._measured.goal, self._result.correct
        yield from self._engine.run(_GradientChecks(self._threat, goal, correct))
        reference = self._standing("gradients", _gradient_stages(STEPS))
        yield from self._radius_checks(reference)

        def against_reference(name: str, label: str, stages: list[Stage]) -> Check:
            return _comparison(name, label, self._standing(label, stages), reference)

        yield against_reference("one_step", "one step", [Stage("apgd-ce", steps=1, restarts=1)])
        yield against_reference("more_steps", "twice the steps", _gradient_stages(2 * STEPS))
        if can_search_at_random(self._threat, self._engine.examples.shape):
            yield against_reference("queries", "Square", [Stage("square", steps=QUERIES)])
        else:
            yield _check("queries", None, "Square cannot run on these inputs or this threat model")
        yield against_reference("noise", "noise", [Stage(build=_random_noise, loss="margin")])
        if isinstance(self._measured, Transfer):
            yield _comparison("transfer", "transfer", self._result.robust, reference)
        else:
            yield _check("transfer", None, "needs another model: give --transfer-from")

    def _radius_checks(self, reference: Tensor) -> Iterator[Check]:
        stages, radius, widest = _gradient_stages(STEPS), self._threat.eps, self._widest_radius()
        unbounded = self._standing("no bound", stages, widest)
        standing = int(unbounded.sum())
        yield _check("unbounded", not standing, f"{standing} stand", standing=standing)

        half, double = self._standing("half the radius", stages, radius / 2), unbounded
        if 2 * largest_radius(self._threat) < widest:
            double = self._standing("twice the radius", stages, 2 * radius)
        risen = int(((reference & ~half) | (double & ~reference)).sum())
        at_half, at_radius, at_double = (int(each.sum()) for each in (half, reference, double))
        yield _check(
            "radius",
            not beyond_chance(risen, len(reference)),
            f"{at_half}, {at_radius} and {at_double} stand at ½, 1 and 2 radii; {risen} fell only "
            "at a smaller one",
            half=at_half,
            standing=at_radius,
            double=at_double,
            extra=risen,
        )

    def _widest_radius(self) -> float:
        """The radius that allows any image."""
        examples = self._engine.examples
        x = examples.first(1, torch.device("cpu"))
        widest = float(widest_radius(for_first(self._threat, x, examples.shape), x))
        return math.nextafter(widest, 0)  # A radius of exactly 1 is refused as a slip for 1/255.

    def _standing(self, label: str, stages: list[Stage], radius: Any = None) -> Tensor:
        """Which examples withstand these stages, by default at the threat model's own radius."""
        threat = self._threat if radius is None else self._threat.with_radius(radius)
        settings = {field.name: getattr(self._measured, field.name) for field in fields(Robustness)}
        settings |= {"threat": threat, "suite": stages, "budget": 1.0, "individual": False}
        result = self._engine.run(_Trial(**settings), stage_prefix=f"checklist, {label}: ")
        if largest_radius(threat) <= largest_radius(self._threat):
            self.broken |= result.broken_by >= 0
        return result.robust


def _gradient_stages(steps: int) -> list[Stage]:
    return [
        Stage("apgd-ce", steps=steps, restarts=1),
        Stage("apgd-t", steps=steps, targets=_TARGETS, loss="margin"),
    ]


def _random_noise(threat: ThreatModel) -> Attack:
    """The worst of some random points of the threat model."""

    @torch.no_grad()
    def noise(score: Score, x: Tensor, key: Tensor) -> Tensor:
        worst, highest = x, score(x)
        for draw in range(DRAWS):
            z = threat.sample(random.fold(key, draw), x)
            loss = score(z)
            worst, highest = where_rows(loss > highest, z, worst), torch.maximum(loss, highest)
        return worst

    return noise


@dataclass(frozen=True)
class _GradientChecks(Measurement[list[Check]]):
    """Looks at the gradient of the cross-entropy, which most attacks follow, at correct images."""

    threat: ThreatModel
    goal: Goal
    correct: Tensor

    @property
    def name(self) -> str:
        return "checklist"

    def run(self, engine: Engine) -> list[Check]:
        def logits(z: Tensor) -> Tensor:
            return engine.model.outputs.as_logits(engine.model(z))

        def faults(x: Tensor, y: Tensor, key: Tensor) -> dict[str, Tensor]:
            score = ModelScore(logits, y, loss=self.goal.loss("ce"), goal=self.goal)
            first, second = (_direction(score.read_raw(x, True).grad) for _ in range(2))
            vanishes = ~first.any(1)
            differs = (first * second).sum(1) < _ALIKE
            return {"vanishing": vanishes, "stochastic": differs & ~vanishes}

        examples = engine.examples.under(self.threat, self.goal)
        found = engine.map("gradients", faults, examples=examples, stage="checklist, gradients")
        checks = []
        for name, fault in (("vanishing", "zero or NaN"), ("stochastic", "unlike a second one")):
            flags = found[name][self.correct]
            faulty, correct = int(flags.sum()), len(flags)
            finding = f"{fault} at {faulty} of {counted(correct, 'correct image')}"
            checks.append(_check(name, not widespread(flags), finding, faulty=faulty, of=correct))
        return checks


def _direction(grad: Tensor) -> Tensor:
    """Rows of length 1 or 0. Float64 keeps the squares of tiny gradients above zero."""
    return torch.nn.functional.normalize(finite_part(grad).flatten(1).double(), eps=1e-300)


def _comparison(name: str, label: str, standing: Tensor, reference: Tensor) -> Check:
    """Passes unless the other attack broke many examples that the reference left."""
    left, by_gradients = int(standing.sum()), int(reference.sum())
    extra = int((reference & ~standing).sum())
    return _check(
        name,
        not beyond_chance(extra, len(reference)),
        f"{left} stand under {label}, {by_gradients} under APGD; {extra} more fell",
        standing=left,
        reference=by_gradients,
        extra=extra,
    )


def _check(name: str, passed: bool | None, finding: str, **counts: int) -> Check:
    return Check(name=name, claim=_CLAIMS[name], passed=passed, finding=finding, counts=counts)
