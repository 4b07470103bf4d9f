"""The Fast Adaptive Boundary attack (Croce & Hein 2020)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tree
from ..errors import check_range
from ..rows import TINY, finite_part, per_row, row_max, row_sum, where_rows
from ..searches import (
    Attack,
    ModelScore,
    Move,
    Reading,
    Score,
    Search,
    looks_like_labels,
    none_fooled,
    one_per_image,
    read,
    run,
)
from ..threats import UNIT, ThreatModel, box_bounds, lacking, project_if_outside
from ..torch_internals.tracing import is_plain_eager, replaceable
from ..tree.types import Key
from .budget import Budget
from .builtin import BuiltinAttack

_BIAS = 0.1  # The most that a step leans toward the clean image.
_OVERSHOOT = 1.05  # Of a step to the boundary, so that it crosses.
_BACK_STEP = 0.9  # The share of a perturbation that is kept once it fools the model.


def fab(threat: ThreatModel, *, steps: int = 100, random_start: bool = False) -> Attack:
    """Seek the nearest point of positive score, and return it if it is within the radius.

    Each step projects onto the linearised decision boundary, with a bias towards x. Examples
    with no such point come back as they were. The score must be positive just where the model
    is fooled, as `margin` is. It may also be N×K, with the margin of every class, in which case
    each step heads for the nearest of the K boundaries, at the cost of K backward passes. Given a
    `ModelScore`, it takes its goal's margin, whatever the score's loss.

    Args:
        random_start: Start at half the radius from x, as restarts do, and not at x.
    """
    check_range("steps", steps, at_least=1)

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        if isinstance(score, ModelScore):
            score = score.replace(loss=score.goal.margin)

        def margins(z: Tensor) -> Tensor:
            values = score(z)
            if not isinstance(values, Tensor) or values.ndim != 2:
                values = one_per_image(values, z)
            return values.reshape(z.shape[0], -1)

        def look(move: Move, z: Tensor) -> Reading:
            if move.gradient:
                return nearest_boundary(threat, margins, z)
            highest = read(lambda at: margins(at).amax(1), z, gradient=False).loss
            return Reading(highest, fooled=highest > 0)

        if looks_like_labels(key):
            # This refuses logits, which cannot otherwise be told from margins.
            read(score, x, gradient=False)
        state = run(_search(threat, steps, random_start), look, x, key)
        return where_rows(state.fooled, project_if_outside(threat, state.best, x), x.detach())

    built = BuiltinAttack(attack, fab, threat, {"steps": steps, "random_start": random_start})
    _check_ability(threat)  # After that has refused what is no threat model at all.
    return built


def fab_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    _check_ability(threat)
    if budget.targeted:
        return _search(threat, budget.steps, budget.restart)
    look = partial(_look_at_all, threat)
    cross = Move(partial(_cross, threat), gradient=budget.boundaries, look=look)
    return _search(threat, budget.steps, budget.restart, cross)


def nearest_by_fab(threat: ThreatModel, budget: Budget) -> Search:
    """FAB that goes on to its end, however near it has come. No point lies within a radius of 0."""
    return fab_for_evaluation(threat.with_radius(0.0), budget)


def _check_ability(threat: ThreatModel) -> None:
    if not threat.finds_boundaries:
        raise lacking(threat, "FAB", "the methods dual_size and shortest")


def _look_at_all(threat: ThreatModel, score: ModelScore, z: Tensor) -> Reading:
    return nearest_boundary(threat, lambda at: score.goal.margins(score.model(at), score.y), z)


@replaceable
class _State(NamedTuple):
    x: Tensor
    point: Tensor
    best: Tensor
    distance: Tensor  # Of the best point, in radii.
    fooled: Tensor


def _search(
    threat: ThreatModel, steps: int, random_start: bool, cross: Move | None = None
) -> Search:
    def start(x: Tensor, key: Key) -> _State:
        z = x
        if random_start:
            noise = threat.noise_like(key, x)
            z = threat.clamp_to_box(x + noise / per_row(2 * threat.relative_size(noise) + TINY, x))
        distance = x.new_full(x.shape[:1], torch.inf)
        return _State(x, point=z, best=x, distance=distance, fooled=none_fooled(x))

    if cross is None:
        cross = Move(partial(_cross, threat))
    step_back = Move(partial(_step_back, threat), gradient=0)
    return Search(start, [(cross, step_back)] * steps, keeps_best=True)


def nearest_boundary(
    threat: ThreatModel, margins: Callable[[Tensor], Tensor], z: Tensor
) -> Reading:
    """Of K margins (N×K), the value and gradient of the one whose linearised zero is nearest.

    A margin with no gradient, such as that of an example's own class, is passed over.
    """
    values, gradient_of = _columns(margins, z)
    value, grad = torch.zeros_like(values[:, 0]), torch.zeros_like(z)
    nearest = value + torch.inf
    for k in range(values.shape[1]):
        column = finite_part(gradient_of(k))
        slope = threat.dual_size(column)
        distance = values[:, k].abs() / (slope + TINY)
        nearer = (distance < nearest) & (slope > 0)
        value = torch.where(nearer, values[:, k], value)
        grad = where_rows(nearer, column, grad)
        nearest = torch.where(nearer, distance, nearest)
    return Reading(value, grad=grad)


def _columns(
    function: Callable[[Tensor], Tensor], z: Tensor
) -> tuple[Tensor, Callable[[int], Tensor]]:
    """One forward pass, and the gradient of any one column of its result."""
    if is_plain_eager():
        at = z.detach().requires_grad_()
        with torch.enable_grad():
            values = function(at)

        def pull_back(weights: Tensor) -> tuple[Tensor, ...]:
            if not values.requires_grad:
                return (tree.zeros_like(z),)
            return torch.autograd.grad(
                values, at, weights, retain_graph=True, materialize_grads=True
            )

    else:
        values, pull_back = torch.func.vjp(function, z)[:2]
    columns = torch.arange(values.shape[1], device=z.device).expand_as(values)

    def gradient_of(column: int) -> Tensor:
        (grad,) = pull_back((columns == column).to(values.dtype))
        return grad.detach()

    return values.detach(), gradient_of


def shortest_move(threat: ThreatModel, v: Tensor, normal: Tensor, height: Tensor) -> Tensor:
    """The shortest move inside the box from `v` to the zero of a linear function.

    That function has the gradient `normal`, and at `v` the value `height`. Where its zero is
    out of reach, the move goes as far as the box allows.
    """
    scale = row_max(normal.abs()).clamp_min(1e-30)
    slope, gap = normal * (-height.sign() / scale), height.abs() / scale
    direction, weight = slope.sign(), slope.abs()
    # The room of a pixel is high − v if it moves up, and v − low if it moves down.
    upward = direction.relu()
    if threat.box is not UNIT:
        low, high = box_bounds(threat, v)
        upward, v = upward * (high - low), v - low
    room = torch.addcmul(upward, direction, v, value=-1)
    out_of_reach = row_sum(weight * room) <= gap
    move = threat.shortest(weight, room, gap)
    return direction * torch.lerp(move, room, out_of_reach.to(v.dtype))


def _cross(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    """Step just past the linearised boundary, from a mixture of the point and the clean image."""
    x, z = state.x, state.point
    normal = finite_part(reading.grad)
    height = finite_part(per_row(reading.loss, z).to(z.dtype))
    from_z = shortest_move(threat, z, normal, height)
    from_x = shortest_move(threat, x, normal, height + row_sum(normal * (x - z)))
    near, far = threat.size(from_z).clamp_min(1e-8), threat.size(from_x).clamp_min(1e-8)
    bias = per_row((near / (near + far)).clamp_max(_BIAS), z)
    crossed = torch.lerp(z.add(from_z, alpha=_OVERSHOOT), x.add(from_x, alpha=_OVERSHOOT), bias)
    return state._replace(point=threat.clamp_to_box(crossed))


def _step_back(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    """Where the point fools the model, keep it if it is the nearest, and step back toward x."""
    assert reading.fooled is not None
    x, z = state.x, state.point
    distance = threat.relative_size(z - x)
    nearer = reading.fooled & (distance < state.distance)
    distance = torch.where(nearer, distance, state.distance)
    share = per_row(reading.fooled.to(z.dtype) * (1 - _BACK_STEP), z)
    return _State(
        x=x,
        point=torch.lerp(z, x, share),
        best=where_rows(nearer, z, state.best),
        distance=distance,
        fooled=distance <= 1,
    )
