"""Objectives that attack with a single gradient, and guard against catastrophic overfitting.

Each takes a threat model and not an attack, since its step is a part of the method. Π is the
threat model's projection, and "sign" stands for its `ascend`. ℓ is the criterion with smoothed
labels, in the attack as in the loss.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import attacks
from ...attacks import ThreatModel
from ...errors import InputError, check_range
from ...parallel import World
from ...rows import per_row
from ...tree import Scalar
from ...tree.types import Batch, Key
from ._nuclear_norm import nuclear_norm_terms
from ._shared import CROSS_ENTROPY, accuracies, attacked_images, classifier, with_smoothing
from .criteria import Criterion, class_logits
from .protocols import Forward, Memory, Metrics, Objective, Sizes

_TINY = 1e-30
"""Keeps a quotient finite where the gradient or the radius is zero."""


def fgsm_pgi(
    threat: ThreatModel,
    *,
    step_size: Scalar | None = None,
    weight: float = 10.0,
    decay: float = 0.3,
    reset_every: int = 40,
    criterion: Criterion = CROSS_ENTROPY,
    smoothing: float = 0.0,
    attack_in_training_mode: bool = False,
    world: World | None = None,
) -> Objective:
    """FGSM from a prior-guided initialisation (Jia et al. 2022).

    Each example keeps a perturbation δ and a momentum m. With g the gradient at s = Π(x + δ), the
    model trains on z = Π(s + step_size·sign g) with ℓ(f(z), y) + weight·mean (f(z) − f(s))². Then
    m ← g/mean|g| + decay·m, with the mean over the batch, and δ ← Π(s + step_size·sign m) − x.

    Both are kept in 16 bits, which makes 4 bytes for each pixel value of the data set. δ is kept in
    radii, so it follows a radius that changes. As in the authors' code, δ and m are not moved with
    the image: they are added to whichever crop and flip the example has at its next visit.

    Args:
        step_size: By default the radius.
        reset_every: After this many visits, which is about as many epochs, an example begins again
            with m = 0 and δ = ±eps at random.
        world: The processes that share each batch.
    """
    _check(threat, step_size)
    check_range("weight", weight, at_least=0)
    check_range("decay", decay, at_least=0, below=1)
    check_range("reset_every", reset_every, at_least=1, below=2**31)
    loss_of = with_smoothing(criterion, smoothing)
    world = world or World()

    def memory(sizes: Sizes) -> Memory:
        return {
            "delta": torch.zeros(sizes.shape, dtype=torch.float16),
            "momentum": torch.zeros(sizes.shape, dtype=torch.bfloat16),  # It needs the range.
            "visits": torch.zeros((), dtype=torch.int32),
        }

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        x, kept, radius = batch.x, batch.memory, threat.radius_for(batch.x)
        _check_shape(kept["delta"], x)
        is_reset = per_row(kept["visits"] % reset_every == 0, x)
        delta = torch.where(is_reset, _random_sign(threat, key, x), kept["delta"].to(x.dtype))
        start = threat.project(x + radius * delta, x)
        model = classifier(forward, train=attack_in_training_mode)
        grad = attacks.ModelScore(model, batch.y, loss=loss_of).read(start).grad
        earlier = torch.where(is_reset, 0, kept["momentum"].to(x.dtype))
        momentum = grad / (world.mean(grad.abs().mean()) + _TINY) + decay * earlier
        z = threat.project(start + _ascent_step(threat, step_size, grad), x)
        next_start = threat.project(start + _ascent_step(threat, step_size, momentum), x)
        entries = {
            "start": start,
            "delta": (next_start - x) / (radius + _TINY),
            "momentum": momentum,
            "visits": kept["visits"] + 1,
        }
        return batch._replace(x_adv=z, memory=entries)

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        model = classifier(forward, train=True)
        started, attacked = model(batch.memory["start"]), model(attacked_images(batch))
        penalty = (attacked - started).square().flatten(1).mean(1)
        metrics = {**accuracies(batch.y, attacked=attacked), "penalty": penalty}
        return loss_of(attacked, batch.y) + weight * penalty, metrics

    return Objective(prepare, loss, memory=memory, unaligned=True)


def nuat(
    threat: ThreatModel,
    *,
    step_size: Scalar | None = None,
    weight: float = 4.0,
    progress: Scalar = 1.0,
    criterion: Criterion = CROSS_ENTROPY,
    smoothing: float = 0.0,
    attack_in_training_mode: bool = False,
    world: World | None = None,
) -> Objective:
    """Nuclear-norm adversarial training (Sriramanan et al. 2021): ℓ(f(x), y) + λ·R(z).

    R(z) = ‖f(x) − f(z)‖_*/N is the nuclear norm of the batch's N×K differences of logits. The
    attack starts at x ± eps/2 at random, and takes one projected step up ℓ(f(z), y), to which every
    second batch adds λ·R(z). Under gradient accumulation, each part has a norm of its own.

    Args:
        step_size: By default the radius.
        progress: The share of the run that is done. λ = weight·progress, so that it rises from 0.
        world: The processes that share each batch.
    """
    _check(threat, step_size)
    check_range("weight", weight, at_least=0)
    check_range("progress", progress, at_least=0, at_most=1)
    loss_of = with_smoothing(criterion, smoothing)
    world = world or World()

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        x, model = batch.x, classifier(forward, train=attack_in_training_mode)
        with torch.no_grad():
            clean = model(x)

        def maximised(logits: Tensor, y: Tensor) -> Tensor:
            strength = weight * progress * (batch.shared % 2)  # The shared state counts the steps.
            return loss_of(logits, y) + strength * nuclear_norm_terms(clean - logits, world)

        start = threat.project(x + threat.radius_for(x) / 2 * _random_sign(threat, key, x), x)
        grad = attacks.ModelScore(model, batch.y, loss=maximised).read(start).grad
        return batch._replace(
            x_adv=threat.project(start + _ascent_step(threat, step_size, grad), x)
        )

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        model = classifier(forward, train=True)
        clean, attacked = model(batch.x), model(attacked_images(batch))
        penalty = nuclear_norm_terms(clean - attacked, world)
        metrics = {**accuracies(batch.y, clean=clean, attacked=attacked), "penalty": penalty}
        return loss_of(clean, batch.y) + weight * progress * penalty, metrics

    return Objective(
        prepare, loss, shared=lambda sizes: torch.tensor(0), update=lambda steps, _: steps + 1
    )


def free(
    threat: ThreatModel,
    *,
    step_size: Scalar | None = None,
    replays: int = 4,
    criterion: Criterion = CROSS_ENTROPY,
    smoothing: float = 0.0,
) -> Objective:
    """Free adversarial training (Shafahi et al. 2019): ℓ(f(z), y) at z = Π(x + δ).

    The backward pass that gives the weights' gradient also gives g, that of z, and then
    δ ← z − x + step_size·sign g. There is a δ for each place in the batch, which carries over from
    one batch to the next.

    Args:
        step_size: By default the radius.
        replays: The steps that each batch is given to. An epoch has this many times the steps.
    """
    _check(threat, step_size)
    check_range("replays", replays, at_least=1, at_most=1000)
    loss_of = with_smoothing(criterion, smoothing)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        x, deltas = batch.x, batch.shared
        _check_shape(deltas, x)
        assert batch.index is not None
        z = threat.project(x + deltas[batch.index % deltas.shape[0]].to(x.dtype), x)
        return batch._replace(x_adv=z, memory={"delta": z - x})

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        logits = class_logits(forward(attacked_images(batch)), batch.x)
        return loss_of(logits, batch.y), accuracies(batch.y, attacked=logits)

    def update(deltas: Tensor, memory: Memory) -> Tensor:
        # A batch may be short, or be longer by further views of its images.
        new = memory["delta"] + _ascent_step(threat, step_size, memory["input_gradient"])
        return torch.cat([new[: deltas.shape[0]], deltas[new.shape[0] :]])

    return Objective(
        prepare,
        loss,
        shared=lambda sizes: torch.zeros(sizes.batch_size, *sizes.shape),
        update=update,
        input_gradient=True,
        replays=replays,
    )


def _check(threat: Any, step_size: Scalar | None) -> None:
    if not isinstance(threat, ThreatModel):
        raise TypeError(
            "This objective takes its own step, so give it a threat model, such as "
            f"attacks.linf(8 / 255), and not {type(threat).__name__}."
        )
    check_range("step_size", step_size, at_least=0)


def _check_shape(kept: Tensor, x: Tensor) -> None:
    if kept.shape[1:] != x.shape[1:]:
        raise InputError(
            f"This objective keeps perturbations of the shape {(*kept.shape[1:],)}, but the images "
            f"have {(*x.shape[1:],)}. It cannot follow a resolution ramp."
        )


def _random_sign(threat: ThreatModel, key: Key, x: Tensor) -> Tensor:
    return threat.ascend(threat.noise_like(key, x))


def _ascent_step(threat: ThreatModel, size: Scalar | None, grad: Tensor) -> Tensor:
    return (threat.radius_for(grad) if size is None else size) * threat.ascend(grad)
