"""A loss with state for each example, after self-adaptive training (Huang et al. 2020).

Each example's target starts as its label, and moves towards the model's own predictions. So a
wrong label loses its pull.

    fnrobust train --set objective.name=examples/moving_average_loss.py:self_adaptive \\
        --set objective.options.momentum=0.8
"""

import torch
import torch.nn.functional as F

from fnrobust import training


def self_adaptive(attack, momentum=0.9):
    def memory(sizes):
        return {"average": torch.zeros(sizes.classes)}  # One example's row, before training.

    def loss(forward, batch, key):
        logits = forward(batch.x_adv)
        predicted = logits.detach().softmax(1)
        average = momentum * batch.memory["average"] + (1 - momentum) * predicted
        label = batch.y[:, None] == torch.arange(logits.shape[1], device=logits.device)
        target = average + (1 - average.sum(1, keepdim=True)) * label
        metrics = {
            "robust_accuracy": logits.argmax(1) == batch.y,
            "label_weight": (target * label).sum(1),
        }
        return F.cross_entropy(logits, target, reduction="none"), metrics, {"average": average}

    return training.Objective(training.adversarial(attack).prepare, loss, memory=memory)
