"""A frozen second model, after adversarially robust distillation (Goldblum et al. 2020).

On attacked images, the student learns what a robust teacher says of the clean ones.

    fnrobust train --out runs/teacher
    fnrobust train --set objective.name=examples/distillation.py:distillation \\
        --set objective.options.teacher=runs/teacher/best.safetensors
"""

import torch.nn.functional as F

from fnrobust import attacks, runs, training


def distillation(attack, teacher, temperature=2.0, alpha=0.9):
    def loss(forward, batch, key):
        taught, logits = forward.teacher(batch.x), forward(batch.x_adv)
        divergence = attacks.kl(taught / temperature, logits / temperature)
        own = F.cross_entropy(logits, batch.y, reduction="none")
        metrics = {
            "robust_accuracy": logits.argmax(1) == batch.y,
            "teacher_accuracy": taught.argmax(1) == batch.y,
        }
        return alpha * temperature**2 * divergence + (1 - alpha) * own, metrics

    return training.Objective(
        training.adversarial(attack).prepare, loss, teacher=runs.load_checkpoint(teacher).module()
    )
