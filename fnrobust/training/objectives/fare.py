"""Making an encoder robust, with no labels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import attacks
from ...tree.types import Batch, Key
from .protocols import Forward, Metrics, Objective, current


def fare(attack: attacks.Attack) -> Objective:
    """‖φ(z) − φ₀(x)‖², which the attack maximises too (Schlarmann et al. 2024).

    φ is the input of the classifier, and φ₀ is φ before training. So a classifier that was trained
    on φ₀ keeps working. It gets no gradient here: freeze it, or weight decay shrinks it. Both
    encoders run in inference mode, so that the loss starts at zero for a clean image. Its gradient
    is zero there too, so one of this package's attacks that would start there starts at random.
    """

    def drift(forward: Forward, z: Tensor, target: Tensor) -> Tensor:
        return (forward.features(z, train=False)[1] - target).square().flatten(1).sum(1)

    def prepare(forward: Forward, batch: Any, key: Key) -> Batch:
        with torch.no_grad():
            target = forward.teacher.features(batch.x)[1]
        search = attacks.with_random_start(current(attack))
        z = search(lambda z: drift(forward, z, target), batch.x, key)
        return batch._replace(x_adv=z, memory={"target": target})

    def loss(forward: Forward, batch: Any, key: Key) -> tuple[Tensor, Metrics]:
        return drift(forward, batch.x_adv, batch.memory["target"]), {}

    return Objective(prepare, loss, teacher="initial")
