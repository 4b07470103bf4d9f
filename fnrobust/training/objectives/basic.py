"""What a step minimises: an attack on the batch, and then a loss on what the attack found."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ... import attacks, random
from ...errors import check_range
from ...tree import Scalar
from ...tree.types import Batch, Key
from .criteria import Criterion, classifying, cross_entropy, hard, matched, soft
from .protocols import Forward, Metrics, Objective, current

_CROSS_ENTROPY = cross_entropy()


def standard(*, criterion: Criterion = _CROSS_ENTROPY, smoothing: float = 0.0) -> Objective:
    """ℓ(f(x), y), with no attack. Labels are smoothed to (1 − s)·q + s/K."""
    loss_of = _smoothed(criterion, smoothing)

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        logits = forward(batch.x)
        return loss_of(logits, batch.y), {"accuracy": _correct(logits, batch.y)}

    return Objective(lambda forward, batch, key: batch, loss)


def adversarial(
    attack: attacks.Attack,
    *,
    criterion: Criterion = _CROSS_ENTROPY,
    smoothing: float = 0.0,
    attack_loss: Criterion = attacks.cross_entropy,
    soft_labels: bool = True,
    targeted: bool = False,
    attack_in_training_mode: bool = False,
    clean_pass: bool = False,
    smoothed_attack: bool = False,
) -> Objective:
    """ℓ(f(z), y), where the attack finds z (Madry et al. 2018).

    Args:
        attack_loss: What the attack maximises.
        soft_labels: Attack a mixed label as it is trained on, smoothing included. Otherwise
            attack its largest class. A hard label is attacked as it is.
        targeted: Descend the attack's loss towards a random wrong class. The model still
            trains on the true label.
        attack_in_training_mode: The attack sees batch statistics and dropout.
        clean_pass: Pass x through the model first. It adds nothing to the loss, but gives
            the clean accuracy and updates the running statistics.
        smoothed_attack: Attack every label with its smoothing, hard ones too.
    """
    loss_of = _smoothed(criterion, smoothing)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        attack_key, target_key = random.split(key) if targeted else (key, key)

        def maximised(logits: Tensor, y: Tensor) -> Tensor:
            logits, y = matched(logits, y)
            if targeted:
                targets = attacks.random_targets(target_key, hard(y), logits.shape[-1])
                return -attack_loss(logits, targets)
            if soft_labels and y.ndim > 1:
                return attack_loss(logits, soft(y, logits, smoothing))
            y = hard(y)
            return attack_loss(logits, soft(y, logits, smoothing) if smoothed_attack else y)

        model = _classifier(forward, attack_in_training_mode)
        score = attacks.ModelScore(model, batch.y, loss=maximised)
        return batch._replace(x_adv=attack(score, batch.x, attack_key))

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        metrics = {}
        if clean_pass:
            with torch.no_grad():
                metrics["accuracy"] = _correct(forward(batch.x), batch.y)
        logits = forward(_attacked(batch))
        return loss_of(logits, batch.y), {**metrics, "robust_accuracy": _correct(logits, batch.y)}

    return Objective(prepare, loss)


def trades(
    attack: attacks.Attack,
    *,
    beta: Scalar = 6.0,
    criterion: Criterion = _CROSS_ENTROPY,
    smoothing: float = 0.0,
    attack_in_training_mode: bool = False,
) -> Objective:
    """ℓ(f(x), y) + β·KL(p ‖ p′), with p = softmax f(x) and p′ = softmax f(z) (Zhang et al. 2019).

    The attack maximises the same divergence. Its gradient is zero at x, so one of this package's
    attacks that would start there starts at random. In the loss, the gradient flows through both
    p and p′.
    """
    check_range("beta", beta, at_least=0)
    loss_of = _smoothed(criterion, smoothing)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        model = _classifier(forward, attack_in_training_mode)
        with torch.no_grad():
            clean = model(batch.x)
        score = attacks.ModelScore(model, batch.y, loss=lambda f, y: attacks.kl(clean, f))
        search = attacks.with_random_start(current(attack))
        return batch._replace(x_adv=search(score, batch.x, key))

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        clean, attacked = forward(batch.x), forward(_attacked(batch))
        divergence = attacks.kl(classifying(clean, batch.x), classifying(attacked, batch.x))
        value = loss_of(clean, batch.y) + beta * divergence
        return value, _accuracies(clean, attacked, batch.y)

    return Objective(prepare, loss)


def mart(
    attack: attacks.Attack, *, beta: Scalar = 6.0, attack_in_training_mode: bool = False
) -> Objective:
    """−log p′_y − log(1.0001 − max_{k≠y} p′_k) + β·(1 − p_y)·KL(p ‖ p′) (Wang et al. 2020).

    The attack maximises cross-entropy. MART is defined for hard labels only.
    """
    check_range("beta", beta, at_least=0)

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        clean, y = matched(forward(batch.x), batch.y)
        if y.ndim > 1:
            raise TypeError("MART needs hard labels, so it cannot follow Mixup or CutMix.")
        attacked, true = classifying(forward(_attacked(batch)), y), soft(y, clean)
        rival = (attacked.softmax(-1) * (1 - true)).amax(-1)
        boosted = _CROSS_ENTROPY(attacked, y) - torch.log(1.0001 - rival)
        doubt = 1 - (clean.softmax(-1) * true).sum(-1)
        value = boosted + beta * doubt * attacks.kl(clean, attacked)
        return value, _accuracies(clean, attacked, batch.y)

    return Objective(
        adversarial(attack, attack_in_training_mode=attack_in_training_mode).prepare, loss
    )


def _smoothed(criterion: Criterion, smoothing: float) -> Criterion:
    check_range("smoothing", smoothing, at_least=0, below=1)
    if not smoothing:
        return criterion

    def smoothed(logits: Tensor, y: Tensor) -> Tensor:
        logits, y = matched(logits, y)
        return criterion(logits, soft(y, logits, smoothing))

    return smoothed


def _classifier(forward: Forward, train: bool) -> Callable[[Tensor], Tensor]:
    return lambda x: classifying(forward(x, train=train), x)


def _attacked(batch: Batch) -> Tensor:
    if batch.x_adv is None:
        raise TypeError("The batch has no x_adv: pass it through the objective's prepare first.")
    return batch.x_adv


def _correct(logits: Tensor, y: Tensor) -> Tensor:
    logits, y = matched(logits, y)
    return logits.argmax(-1) == hard(y)


def _accuracies(clean: Tensor, attacked: Tensor, y: Tensor) -> Metrics:
    return {"accuracy": _correct(clean, y), "robust_accuracy": _correct(attacked, y)}
