"""The usual objectives: standard training, adversarial training, TRADES and MART."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import attacks, random
from ...errors import check_range
from ...tree import Scalar
from ...tree.types import Batch, Key
from ._shared import CROSS_ENTROPY, accuracies, attacked_images, classifier, with_smoothing
from .criteria import Criterion, as_classes, as_probabilities, class_logits, matched
from .protocols import Forward, Metrics, Objective


def standard(*, criterion: Criterion = CROSS_ENTROPY, smoothing: float = 0.0) -> Objective:
    """ℓ(f(x), y), with no attack. Labels are smoothed to (1 − s)·q + s/K."""
    loss_of = with_smoothing(criterion, smoothing)

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        logits = forward(batch.x)
        return loss_of(logits, batch.y), accuracies(batch.y, clean=logits)

    return Objective(lambda forward, batch, key: batch, loss)


def adversarial(
    attack: attacks.Attack,
    *,
    criterion: Criterion = CROSS_ENTROPY,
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
    loss_of = with_smoothing(criterion, smoothing)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        attack_key, target_key = random.split(key) if targeted else (key, key)

        def maximised(logits: Tensor, y: Tensor) -> Tensor:
            logits, y = matched(logits, y)
            if targeted:
                targets = attacks.random_targets(target_key, as_classes(y), logits.shape[-1])
                return -attack_loss(logits, targets)
            if soft_labels and y.ndim > 1:
                return attack_loss(logits, as_probabilities(y, logits, smoothing))
            y = as_classes(y)
            if smoothed_attack:
                y = as_probabilities(y, logits, smoothing)
            return attack_loss(logits, y)

        model = classifier(forward, train=attack_in_training_mode)
        score = attacks.ModelScore(model, batch.y, loss=maximised)
        return batch._replace(x_adv=attack(score, batch.x, attack_key))

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        clean = None
        if clean_pass:
            with torch.no_grad():
                clean = forward(batch.x)
        logits = forward(attacked_images(batch))
        return loss_of(logits, batch.y), accuracies(batch.y, clean=clean, attacked=logits)

    return Objective(prepare, loss)


def trades(
    attack: attacks.Attack,
    *,
    beta: Scalar = 6.0,
    criterion: Criterion = CROSS_ENTROPY,
    smoothing: float = 0.0,
    attack_in_training_mode: bool = False,
) -> Objective:
    """ℓ(f(x), y) + β·KL(p ‖ p′), with p = softmax f(x) and p′ = softmax f(z) (Zhang et al. 2019).

    The attack maximises the same divergence. Its gradient is zero at x, so one of this package's
    attacks that would start there starts at random. In the loss, the gradient flows through both
    p and p′.
    """
    check_range("beta", beta, at_least=0)
    loss_of = with_smoothing(criterion, smoothing)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        model = classifier(forward, train=attack_in_training_mode)
        with torch.no_grad():
            clean = model(batch.x)
        score = attacks.ModelScore(model, batch.y, loss=lambda logits, y: attacks.kl(clean, logits))
        search = attacks.with_random_start(attack)
        return batch._replace(x_adv=search(score, batch.x, key))

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        clean, attacked = forward(batch.x), forward(attacked_images(batch))
        divergence = attacks.kl(class_logits(clean, batch.x), class_logits(attacked, batch.x))
        value = loss_of(clean, batch.y) + beta * divergence
        return value, accuracies(batch.y, clean=clean, attacked=attacked)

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
        attacked = class_logits(forward(attacked_images(batch)), y)
        one_hot = as_probabilities(y, clean)
        best_wrong = (attacked.softmax(-1) * (1 - one_hot)).amax(-1)
        boosted = CROSS_ENTROPY(attacked, y) - torch.log(1.0001 - best_wrong)
        clean_error = 1 - (clean.softmax(-1) * one_hot).sum(-1)
        value = boosted + beta * clean_error * attacks.kl(clean, attacked)
        return value, accuracies(batch.y, clean=clean, attacked=attacked)

    prepare = adversarial(attack, attack_in_training_mode=attack_in_training_mode).prepare
    return Objective(prepare, loss)
