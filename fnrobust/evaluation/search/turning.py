"""Turning an attack on another model, so that only its result meets the one under evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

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
from ..inputs.outputs import Logits
from .plans import Plan


def plan_on(source: Logits, plan: Plan) -> Plan:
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
