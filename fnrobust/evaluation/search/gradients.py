"""Whether a model's gradients can guide an attack, and the refusal if none of a suite can move."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random
from ...attacks import ModelScore, Search, ThreatModel, cross_entropy, margin
from ...attacks.pixels import Pixels
from ...attacks.rows import total
from ...attacks.score import raw_reading
from ...attacks.search import completed
from ...attacks.soften import Softened
from ...errors import InputError
from ..engine.batching import Batching
from ..inputs.examples import Examples
from ..inputs.model import true_float32
from ..inputs.threats import for_examples, on_device
from .runner import Runner
from .stages import Plan, Stage, plan_of

SAMPLE = 128
"""Examples that are enough to tell what a model's gradients are like."""

_STEPS = 0.25, 1.0  # Along the gradient, in radii.
_KEPT_PROMISE = 0.1  # The share of the rise that the gradient promises which one step must give.
_ROUNDING = 1e-4  # Of the logits' size. A smaller change in the margin shows nothing.
_WIDESPREAD = 1 / 3
_WIDTH = 0.2  # Of the softening.


class Gradients(NamedTuple):
    """What is wrong with the gradient of the margin, as a flag for each of some examples.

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
    return int(flags.sum()) > _WIDESPREAD * len(flags)


def survey(
    runner: Runner, examples: Examples, rows: Tensor, threat: ThreatModel, batching: Batching
) -> Gradients:
    """The gradients of these examples. Every process must call this, and all get one answer."""
    device = batching.world.device

    def flags() -> Tensor:
        found = [torch.zeros(len(Gradients._fields), 0, dtype=torch.bool)]
        for part in batching.split(rows):
            own = on_device(for_examples(threat, part, examples.shape), device)
            x, y = examples.images(part, device), examples.y[part].to(device)
            keys = random.fold(random.key(0), part).to(device)
            with true_float32(device):
                found.append(torch.stack(_survey_batch(runner, own, x, y, keys)).cpu())
        return torch.cat(found, 1)

    return Gradients(*batching.world.first(batching.locally(flags)))


def _survey_batch(
    runner: Runner, threat: ThreatModel, x: Tensor, y: Tensor, keys: Tensor
) -> Gradients:
    score = ModelScore(runner.model, y, loss=margin)
    clean = raw_reading(score, x, True)
    flat = _is_zero(clean.grad)
    stuck = blind = flat
    if flat.any():
        start = threat.sample(keys, x)
        stuck = blind = flat & _is_zero(raw_reading(score, start, True).grad)
        if runner.softenable is not None:
            softened = Softened(_WIDTH)(ModelScore(runner.softenable, y, loss=margin), start)
            blind = stuck & _is_zero(softened.grad)
    grad = clean.grad.nan_to_num(0.0, 0.0, 0.0)
    misleading = torch.zeros_like(flat)
    if not isinstance(threat, Pixels):  # There no step is short.
        misleading = ~flat
        rounding = _ROUNDING * clean.logits.float().abs().amax(1)
        for step in _STEPS:
            z = threat.project(x + step * threat.radius_for(x) * threat.ascend(grad), x)
            promised = total(grad * (z - x)).flatten()
            rise = raw_reading(score, z, False).loss - clean.loss
            misleading &= rise < _KEPT_PROMISE * promised - rounding
    entropy = raw_reading(ModelScore(runner.model, y, loss=cross_entropy), x, True)
    not_finite = ~clean.grad.flatten(1).isfinite().all(1)
    return Gradients(flat, stuck, blind, not_finite, misleading, _is_zero(entropy.grad))


def _is_zero(grad: Tensor) -> Tensor:
    return (grad.nan_to_num(0.0, 0.0, 0.0) == 0).flatten(1).all(1)


def can_search_at_random(threat: ThreatModel, shape: Sequence[int]) -> bool:
    """Whether Square runs under this threat model, on inputs of this shape."""
    one = on_device(for_examples(threat, torch.arange(1), shape), torch.device("cpu"))
    try:
        plan_of(Stage("square", steps=1), one).attack(one, torch.zeros(1, *shape[1:]), 2, False)
    except InputError:
        return False
    return True


def check_can_move(
    plans: Sequence[Plan],
    threat: ThreatModel,
    shape: Sequence[int],
    gradients: Gradients,
    *,
    cause: str | None,
    randomised: bool,
) -> str | None:
    """Refuse attacks that all need a gradient which the model does not have.

    Args:
        cause: Why the model's input has no gradient, if that is known.

    Returns:
        The refusal, if it must wait until a function of the user's asks for a gradient.
    """
    if 2 * int(gradients.stuck.sum()) <= len(gradients.stuck):
        return None
    softening_helps = 2 * int(gradients.blind.sum()) <= len(gradients.blind)

    def moves(plan: Plan) -> bool:
        if plan.kind.family == "transfer":
            return True
        if plan.kind.family == "random":
            return not randomised
        if plan.own is not None and isinstance(search := plan.own(threat), Search):
            iterations = completed(search).iterations
            return not any(move.gradient for moves in iterations for move in moves)  # type: ignore[union-attr]
        return plan.softens and softening_helps

    cause = cause or "its gradient is zero or NaN at most of the images"
    remedy = "Attack a similar model that has one, with --transfer-from."
    if randomised:
        cause += ", and it is randomised, which defeats Square"
    elif can_search_at_random(threat, shape):
        remedy = "The suites standard and square search without one: use --suite standard."
    if any(plan.minimal and not moves(plan) for plan in plans):
        raise InputError(
            f"The search for minimum radii needs the model's gradient, but {cause}. {remedy} For "
            "a curve, give --radii in place of --minimum."
        )
    if any(moves(plan) for plan in plans):
        return None
    refusal = f"These attacks need the model's gradient, but {cause}. {remedy}"
    if any(plan.own is not None and not plan.steps for plan in plans):
        return refusal
    raise InputError(refusal)
