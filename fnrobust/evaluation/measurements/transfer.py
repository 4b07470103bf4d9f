"""Transfer: a suite's attacks run on another model, and only their results meet this one.

A point that has only just crossed the source's boundary transfers badly. So a run never stops
early, and offers its point of highest loss. For the same reason FAB and Square are left out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...searches import (
    ModelScore,
    Move,
    Reading,
    Search,
    State,
    completed,
    look,
    map_moves,
    moves_in,
)
from ...speed.quick import for_attacks
from ..engine.engine import Engine
from ..engine.identity import content_digest
from ..engine.options import Options
from ..inputs.model import inspect_model, true_float32, wrap_model
from ..inputs.outputs import Logits
from ..search.plans import Plan
from ..suites.named import SUITES, suite_of
from ..suites.suite import Suite
from .robustness import Robustness

_INSPECTED_IMAGES = 8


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
        names = ", ".join(dict.fromkeys(plan.name for plan in plans))
        title = f"Transfer from {self.source_name} ({names})"
        return Suite(suite.name, title, False, [(SUITES["short"], plans)], [])

    def _suite_for(self, engine: Engine) -> Suite:
        with engine.world.together():
            source = self._source_logits(engine)
        suite = self._chosen_suite()
        plans = [_plan_on(source, plan) for plan in suite.plans]
        return suite._replace(parts=[(SUITES["short"], plans)])

    def _code(self, options: Options) -> list[str]:
        return [*super()._code(options), content_digest(self.source), *self.source_code]

    def _source_logits(self, engine: Engine) -> Logits:
        """The source as attacks run it: from this model's images to logits in its order."""
        x = self._resized(engine.examples.first(_INSPECTED_IMAGES, engine.world.device))
        unfit = "The source of the transfer does not fit."
        try:
            source = inspect_model(wrap_model(self.source, x), x, len(x), flip=False)
        except InputError as error:
            raise InputError(f"{unfit} {error}") from error
        if source.no_gradient:
            raise InputError(f"Transfer needs the source's gradient, but {source.no_gradient}.")
        if source.classes != engine.model.classes:
            raise InputError(
                f"The source of the transfer has {source.classes} classes, and the model "
                f"{engine.model.classes}."
            )
        with true_float32(x.device):
            with torch.no_grad():
                fault = source.outputs.fault or source.outputs.fault_in(source(x))
            if fault:
                raise InputError(f"{unfit} {fault}")
            quick = for_attacks(source.unflipped, x) if source.is_plain else source
        order: Tensor | slice = slice(None)
        if self.source_order is not None:
            order = torch.tensor(self.source_order, device=x.device)
        return lambda z: source.outputs.as_logits(quick(self._resized(z)))[:, order]

    def _resized(self, x: Tensor) -> Tensor:
        if self.source_size is None or tuple(x.shape[2:]) == self.source_size:
            return x
        return torch.nn.functional.interpolate(x, self.source_size, mode="bilinear", antialias=True)


def _plan_on(source: Logits, plan: Plan) -> Plan:
    """The plan, with its attack turned on the source."""

    def turned(build: Callable[..., Any] | None) -> Any:
        if build is None:
            return None
        return lambda *arguments: _attack_on(source, build(*arguments))

    kind = plan.kind._replace(family="transfer", search=turned(plan.kind.search))
    return plan._replace(kind=kind, own=turned(plan.own))


def _attack_on(source: Logits, attack: Any) -> Any:
    """An attack that reads the source in place of the model. A search ends by asking the model."""
    if not isinstance(attack, Search):
        return lambda score, x, key: attack(score.replace(model=source), x, key)

    def look_at_source(move: Move, score: ModelScore, z: Tensor) -> Reading:
        reading = look(move, score.replace(model=source, soften=True), z)
        return reading._replace(fooled=torch.zeros_like(reading.loss, dtype=torch.bool))

    looks: dict[object, Any] = {}  # Moves that read alike share one, and so share a CUDA graph.

    def turned(move: Move) -> Move:
        kind = move.gradient, move.look, move.softening
        shared_look = looks.setdefault(kind, partial(look_at_source, move))
        return move._replace(look=shared_look, softening=0.0)

    search = completed(attack)
    *moves, last = moves_in(map_moves(turned, search))
    last = last._replace(update=partial(_then_offer_best, last.update))
    return search._replace(iterations=[*moves, last, Move(_take_verdict, 0)])


def _then_offer_best(
    update: Callable[[State, Reading], State], state: State, reading: Reading
) -> State:
    state = update(state, reading)
    return state._replace(point=state.best)


def _take_verdict(state: State, reading: Reading) -> State:
    return state._replace(fooled=reading.fooled)
