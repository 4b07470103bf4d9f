"""Telling whether an attack of the user's own is still the same, so that its work can resume."""

import hashlib
import secrets

import torch
from torch import Tensor

from ... import random
from ...goals import MISCLASSIFICATION, predictions
from ...searches import ModelScore
from ...threats import ThreatModel
from ...torch_internals.tracing import is_plain_eager
from ..engine.identity import content_digest
from ..inputs.examples import digest
from ..inputs.model import true_float32
from .plans import Plan

_HIDDEN_UNITS = 16


def attack_digest(plan: Plan, threat: ThreatModel, x: Tensor, classes: int) -> str:
    """A digest of an attack's code and settings, and of all that it does to a small fixed model.

    That model stands in for the real one, whose gradients need not repeat bit for bit.
    """
    first = _random_matrix(0, x[0].numel(), _HIDDEN_UNITS, x.device)
    second = _random_matrix(1, _HIDDEN_UNITS, classes, x.device)
    queries = hashlib.sha256()

    def stand_in(z: Tensor) -> Tensor:
        return (z.flatten(1) @ first).tanh() @ second

    def watched(z: Tensor) -> Tensor:
        if is_plain_eager():
            queries.update(digest("", [z]).encode())
        return stand_in(z)

    y = predictions(stand_in(x))
    target = (y + 1) % classes if plan.targets else None
    score = ModelScore(watched, y, loss=plan.loss_for(MISCLASSIFICATION), target=target)
    attack = plan.attack(threat, x, classes, False)
    code = content_digest((attack if plan.own else None, plan.loss))
    try:
        with random.forked(random.key(0), x.device), true_float32(x.device), torch.enable_grad():
            z = attack(score, x.clone(), random.split(random.key(0, x.device), len(x)))
    except Exception:  # It may suit only the real model. Then its work is never reused.
        return secrets.token_hex()
    return digest(code + queries.hexdigest(), [z] if isinstance(z, Tensor) else [])


def _random_matrix(seed: int, inputs: int, outputs: int, device: torch.device) -> Tensor:
    return random.normal(random.key(seed, device), (inputs, outputs)) / inputs**0.5
