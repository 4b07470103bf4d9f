"""Whether a model's gradients can guide an attack, and the refusal if none of a suite can move."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...goals import Goal
from ...rows import finite_part, row_sum
from ...searches import ModelScore, Reading, Search, completed, moves_of
from ...speed.memory import Batching
from ...threats import ThreatModel
from ..inputs.examples import Examples
from ..inputs.model import InspectedModel, true_float32
from ..inputs.threats import for_examples, for_first, on_device
from .plans import Plan, plan_of
from .runner import Runner
from .stages import Stage

SAMPLE = 128
"""Examples that are enough to tell what a model's gradients are like."""

_STEPS = 0.25, 1.0  # Along the gradient, in radii.
_KEPT_PROMISE = 0.1  # The share of the rise that the gradient promises which one step must give.
_ROUNDING = 1e-4  # Of the logits' size. A smaller change in the margin shows nothing.
_WIDESPREAD = 1 / 3
_SOFTENING = 0.2


class Gradients(NamedTuple):
    """What is wrong with the gradient of the goal's margin, as a flag for each of some examples.

    Attributes:
        flat: It is zero or NaN at the clean image.
        stuck: It is so at a random start too.
        blind: It is so there even when it is softened.
        not_finite: Some of it is NaN or infinite.
        misleading: Steps along it raise the margin by far less than it promises.
        saturated: The cross-entropy has no gradient.
    """

    flat: Tensor
    stuck: Tensor
    blind: Tensor
    not_finite: Tensor
    misleading: Tensor
    saturated: Tensor

    @property
    def masked(self) -> bool:
        """Whether it is no guide on so many examples that it cannot be trusted on any."""
        return widespread(self.stuck | self.misleading)


def widespread(flags: Tensor) -> bool:
    """Whether over a third of the flags are set."""
    return int(flags.sum()) > _WIDESPREAD * len(flags)


def survey(
    runner: Runner,
    examples: Examples,
    rows: Tensor,
    threat: ThreatModel,
    batching: Batching,
    goal: Goal,
) -> Gradients:
    """The gradients of these examples. Every process must call this, and all get one answer."""
    device = batching.world.device

    def flags() -> Tensor:
        batches = [torch.zeros(len(Gradients._fields), 0, dtype=torch.bool)]
        for part in batching.split(rows):
            batch_threat = on_device(for_examples(threat, part, examples.shape), device)
            x, y = examples.images(part, device), examples.y[part].to(device)
            keys = random.fold(random.key(0), part).to(device)
            with true_float32(device):
                gradients = _survey_batch(runner, batch_threat, goal, x, y, keys)
            batches.append(torch.stack(gradients).cpu())
        return torch.cat(batches, 1)

    return Gradients(*batching.world.first(batching.locally(flags)))


def _survey_batch(
    runner: Runner, threat: ThreatModel, goal: Goal, x: Tensor, y: Tensor, keys: Tensor
) -> Gradients:
    score = ModelScore(runner.model, y, loss=goal.margin, goal=goal)
    clean = score.read_raw(x, True)
    flat = stuck = blind = _is_zero(clean.grad)
    if flat.any():
        start = threat.sample(keys, x)
        stuck = blind = flat & _is_zero(score.read_raw(start, True).grad)
        if runner.softenable is not None:
            softened = score.replace(model=runner.softenable, soften=True)
            blind = stuck & _is_zero(softened.read_raw(start, True, _SOFTENING).grad)
    if threat.chooses_positions:  # There no step is short.
        misleading = torch.zeros_like(flat)
    else:
        misleading = ~flat & _rises_too_little(score, threat, x, clean)
    cross_entropy = score.replace(loss=goal.loss("ce")).read_raw(x, True)
    return Gradients(
        flat=flat,
        stuck=stuck,
        blind=blind,
        not_finite=~clean.grad.flatten(1).isfinite().all(1),
        misleading=misleading,
        saturated=_is_zero(cross_entropy.grad),
    )


def _rises_too_little(score: ModelScore, threat: ThreatModel, x: Tensor, clean: Reading) -> Tensor:
    """Whether each of `_STEPS` raises the score by far less than its gradient promises."""
    grad = finite_part(clean.grad)
    rounding = _ROUNDING * clean.logits.float().abs().amax(1)
    too_little = []
    for step in _STEPS:
        z = threat.project(x + step * threat.radius_for(x) * threat.ascend(grad), x)
        promised = row_sum(grad * (z - x)).flatten()
        rise = score.read_raw(z, False).loss - clean.loss
        too_little.append(rise < _KEPT_PROMISE * promised - rounding)
    return torch.stack(too_little).all(0)


def _is_zero(grad: Tensor) -> Tensor:
    return (finite_part(grad) == 0).flatten(1).all(1)


def can_search_at_random(threat: ThreatModel, shape: Sequence[int]) -> bool:
    """Whether Square runs under this threat model, on inputs of this shape."""
    like = torch.zeros(1, *shape[1:])
    threat = for_first(threat, like, shape)
    try:
        plan_of(Stage("square", steps=1), threat).attack(threat, like, 2, False)
    except InputError:
        return False
    return True


def check_can_move(
    plans: Sequence[Plan],
    threat: ThreatModel,
    shape: Sequence[int],
    gradients: Gradients,
    model: InspectedModel,
) -> str | None:
    """Refuse attacks that all need a gradient which the model does not have.

    Returns:
        The refusal, if it must wait until a function of the user's asks for a gradient.
    """
    if not _most(gradients.stuck):
        return None

    def moves(plan: Plan) -> bool:
        if plan.kind.family == "transfer":
            return True
        if plan.kind.family == "random":
            return not model.randomised
        attack = None if plan.own is None else plan.own(threat)
        if isinstance(attack, Search) and not plan.softens:
            return not any(move.gradient for move in moves_of(completed(attack)))
        return plan.softens and not _most(gradients.blind)

    cause = model.no_gradient or "its gradient is zero or NaN at most of the images"
    remedy = "Take it from a similar model that has one, with --surrogate or --transfer-from."
    if model.randomised:
        cause += ", and it is randomised, which defeats Square"
    elif can_search_at_random(threat, shape):
        remedy = "Give a --surrogate that has one, or search without one: use --suite standard."
    if any(plan.minimal and not moves(plan) for plan in plans):
        raise InputError(
            f"The search for minimum radii needs the model's gradient, but {cause}. {remedy} For "
            "a curve, give --radii in place of --minimum."
        )
    if any(moves(plan) for plan in plans):
        return None
    refusal = f"These attacks need the model's gradient, but {cause}. {remedy}"
    has_function = any(plan.own is not None and not plan.steps for plan in plans)
    if has_function:
        return refusal
    raise InputError(refusal)


def _most(flags: Tensor) -> bool:
    return 2 * int(flags.sum()) > len(flags)
