"""A new threat model and its attack: a faulty sensor, on which `eps` rows of pixels are anything.

    fnrobust train --norm examples/own_threat_model.py:Rows --eps 1 --out runs/rows \\
        --attack examples/own_threat_model.py:greedy_rows
    fnrobust evaluate runs/rows --suite pgd,examples/own_threat_model.py:greedy_rows
"""

from typing import NamedTuple

import torch

from fnrobust import attacks


class Rows(attacks.ThreatModel):
    """At most `eps` rows of an image differ from the clean one. Three methods say all of that."""

    def size(self, delta):
        return (delta != 0).any(1).any(-1).sum(-1).to(delta.dtype)

    def project(self, z, x):
        z = self.clamp_to_box(z)
        return torch.where(self.best_rows((z - x).abs()), z, x)

    def ascend(self, grad):
        return grad.sign()

    def best_rows(self, worth):
        rank = worth.sum((1, 3), keepdim=True).argsort(dim=2, descending=True).argsort(dim=2)
        return rank + 1 <= self.radius_for(worth)


class State(NamedTuple):
    x: torch.Tensor
    point: torch.Tensor  # The next images that the model is shown.
    slope: torch.Tensor  # The sum of the gradients so far.


def greedy_rows(threat, steps=3):
    """Blacken or whiten each pixel of the rows where the gradients promise the most."""

    def start(x, key):
        return State(x, x, torch.zeros_like(x))

    def update(state, reading):
        slope = state.slope + reading.grad
        extreme = (slope > 0).to(slope.dtype)
        rows = threat.best_rows(slope * (extreme - state.x))
        return State(state.x, torch.where(rows, extreme, state.x), slope)

    return attacks.Search(start, [attacks.Move(update)] * steps)
