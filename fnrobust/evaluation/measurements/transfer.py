"""Transfer: a suite's attacks run on another model, and only their results meet this one.

A point that has only just crossed the source's boundary transfers badly. So a run never stops
early, and offers its point of highest loss. For the same reason FAB and Square are left out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import random
from ...attacks import Attack, ModelScore, Move, Reading, Search, ThreatModel
from ...attacks.direct import attackable
from ...attacks.search import State, completed
from ...errors import InputError
from ...speed.quick import for_attacks
from ..inputs.model import Logits, true_float32
from ..inputs.outputs import inspect_outputs
from ..inputs.traits import inspect
from ..search.stages import Plan
from ..suites.named import SUITES, Choice, Suite, suite_of


def source_form(model: Logits, x: Tensor) -> tuple[Logits, int]:
    """The source as attacks run it, and how many classes it has. `x` is a few images."""
    with torch.inference_mode(False), random.forked(random.key(0), x.device):
        try:
            admitted = attackable(model, x := x.clone())
        except InputError as error:
            raise InputError(f"The source of the transfer does not fit. {error}") from error
        if admitted.no_gradient:
            raise InputError(f"Transfer needs the source's gradient, but {admitted.no_gradient}.")
        with true_float32(x.device):
            traits = inspect(admitted, x)
            plain = not (traits.randomised or traits.dynamic)
            form, outputs = (
                for_attacks(admitted, x) if plain else admitted,
                inspect_outputs(admitted, x),
            )
            if fault := outputs.fault or outputs.fault_in(traits.logits):
                raise InputError(f"The source of the transfer does not fit. {fault}")
        return lambda z: outputs.as_logits(form(z)), admitted.classes


def transferred(choice: Choice, threat: ThreatModel, source: Logits, name: str) -> Suite:
    """The suite, with its gradient attacks and the user's own turned on the source."""
    suite, plain = suite_of(choice, threat), SUITES["short"]
    plans = []
    for place, (kind, given) in enumerate(suite.parts):
        if place in suite.adaptive:  # It would choose its runs by asking the model itself.
            given = suite_of("short", threat).plans
        kept = [plan for plan in given if plan.own or plan.kind.family == "gradient"]
        if given and not kept:
            what = given[0].name if len(given) == 1 else kind.title
            raise InputError(f"{what} stops at the boundary, so it is no attack for transfer.")
        plans += [_moved(plan, source) for plan in kept]
    title = f"Transfer from {name} ({', '.join(dict.fromkeys(plan.name for plan in plans))})"
    return Suite(suite.name, title, False, [(plain, plans)], [])


def _moved(plan: Plan, source: Logits) -> Plan:
    def turned(build: Any) -> Any:
        return build and (lambda *arguments: _on(source, build(*arguments)))

    kind = plan.kind._replace(family="transfer", search=turned(plan.kind.search))
    return plan._replace(kind=kind, own=turned(plan.own))


def _on(source: Logits, attack: Attack) -> Attack:
    def score_of(score: Any) -> ModelScore:
        return ModelScore(source, score.y, loss=score.loss, target=score.target)

    if not isinstance(attack, Search):
        return lambda score, x, key: attack(score_of(score), x, key)

    def look(move: Move, score: ModelScore, z: Tensor) -> Reading:
        own = score_of(score)
        reading = move.look(own, z) if move.look else own.read(z, bool(move.gradient))
        return reading._replace(fooled=torch.zeros_like(reading.loss, dtype=torch.bool))

    search = completed(attack)
    iterations: Any = search.iterations
    *steps, last = [move for moves in iterations for move in moves]
    steps.append(last._replace(update=partial(_offer, last.update)))
    looks = {(move.gradient, move.look): partial(look, move) for move in steps}
    moves = {id(m): (m._replace(look=looks[m.gradient, m.look]),) for m in steps}
    return search._replace(iterations=[*(moves[id(move)] for move in steps), (Move(_verdict, 0),)])


def _offer(update: Callable[[State, Reading], State], state: State, reading: Reading) -> State:
    state = update(state, reading)
    return state._replace(point=state.best)


def _verdict(state: State, reading: Reading) -> State:
    return state._replace(fooled=reading.fooled)
