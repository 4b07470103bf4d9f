"""What a model, a threat model and an attack are, by their content, for resuming."""

import hashlib
import secrets

import torch
from torch import Tensor

from ... import random
from ...attacks import ModelScore, ThreatModel
from ...attacks.score import predictions
from ...torch_internals.tracing import is_plain_eager
from ..engine.identity import content_digest
from ..inputs.examples import digest
from ..inputs.model import true_float32
from .stages import Plan


def attack_digest(plan: Plan, threat: ThreatModel, x: Tensor, classes: int) -> str:
    """A digest of an attack's code and settings, and of all that it does to a small fixed model.

    That model stands in for the real one, whose gradients need not repeat bit for bit.
    """
    first, second = (
        random.normal(random.key(i, x.device), shape) / shape[0] ** 0.5
        for i, shape in enumerate([(x[0].numel(), 16), (16, classes)])
    )
    seen = hashlib.sha256()

    def logits(z: Tensor) -> Tensor:
        return (z.flatten(1) @ first).tanh() @ second

    def model(z: Tensor) -> Tensor:
        if is_plain_eager():
            seen.update(digest("", [z]).encode())
        return logits(z)

    y = predictions(logits(x))
    target = (y + 1) % classes if plan.targets else None
    score = ModelScore(model, y, loss=plan.loss_function, target=target)
    attack = plan.attack(threat, x, classes, False)
    code = content_digest((attack if plan.own else None, plan.loss))
    try:
        with random.forked(random.key(0), x.device), true_float32(x.device), torch.enable_grad():
            z = attack(score, x.clone(), random.split(random.key(0, x.device), len(x)))
    except Exception:  # It may suit only the real model. Then its work is never reused.
        return secrets.token_hex()
    return digest(code + seen.hexdigest(), [z] if isinstance(z, Tensor) else [])
