"""Making an encoder robust, with no labels."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import attacks
from ...tree.types import Batch, Key
from ._shared import attacked_images
from .protocols import Forward, Metrics, Objective


def fare(attack: attacks.Attack) -> Objective:
    """‖φ(z) − φ₀(x)‖², which the attack maximises too (Schlarmann et al. 2024).

    φ is the input of the classifier, and φ₀ is φ before training. So a classifier that was trained
    on φ₀ keeps working. It gets no gradient here: freeze it, or weight decay shrinks it. Both
    encoders run in inference mode, so that the loss starts at zero for a clean image. Its gradient
    is zero there too, so one of this package's attacks that would start there starts at random.
    """

    def drift(forward: Forward, z: Tensor, target: Tensor) -> Tensor:
        _, features = forward.features(z, train=False)
        return (features - target).square().flatten(1).sum(1)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        with torch.no_grad():
            _, target = forward.teacher.features(batch.x)
        search = attacks.with_random_start(attack)
        z = search(lambda z: drift(forward, z, target), batch.x, key)
        return batch._replace(x_adv=z, memory={"target": target})

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        return drift(forward, attacked_images(batch), batch.memory["target"]), {}

    return Objective(prepare, loss, teacher="initial")
