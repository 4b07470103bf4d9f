"""The short attack of an epoch's validation, which also notes whether it could do anything."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import attacks, random
from ...goals import predictions
from ...rows import where_rows
from ...torch_internals.tracing import is_plain_eager
from ...tree.types import Key
from ..experiment import Logits

_SIZES = 8
"""Later targets are attacked in batches of so many sizes, as cuDNN tunes itself anew for each."""


class Attacked(NamedTuple):
    """What an attack did to a batch.

    Attributes:
        no_gradient: For each image, whether the attack asked for its gradient and got none.
        moved: Whether the attack tried or returned any point but the clean images.
    """

    x_adv: Tensor
    no_gradient: Tensor
    moved: bool
    trace: list[attacks.TracePoint] | None


@dataclass(frozen=True)
class ValidationAttack:
    """An attack on one set of weights.

    Attributes:
        model: The exact model, which gives the verdicts.
        search_model: A quicker form of it, which the attack sees.
        soften: Whether the attack may take gradients that see past the model's kinks.
        targets: How many of the likeliest wrong classes to aim at in turn.
    """

    attack: attacks.Attack
    model: Logits
    search_model: Logits
    soften: bool
    targets: int

    def __call__(
        self, x: Tensor, y: Tensor, logits: Tensor, keys: Key, trace: attacks.ThreatModel | None
    ) -> Attacked:
        """Attack every image at its first target, and those that withstand it at the others."""
        targets = _likeliest_wrong(logits, y, self.targets)
        loss = partial(attacks.margin, target=targets[0]) if targets else attacks.cross_entropy
        watched = _WatchedModel(self.search_model, x)
        if trace is None:
            points = None
            x_adv = self.attack(self._score(watched, y, targets[0] if targets else None), x, keys)
        else:
            x_adv, points = attacks.trace(
                self.attack, trace, watched, x, y, keys, loss=loss, soften=self.soften
            )
        for turn, target in enumerate(targets[1:], 1):
            with torch.no_grad():
                robust = (predictions(logits) == y) & (predictions(self.model(x_adv)) == y)
            again = self._attack_some(robust, x, y, target, random.fold(keys, turn))
            x_adv = where_rows(robust, again, x_adv)
        moved = bool(watched.moved | (x_adv != x).any())
        return Attacked(x_adv.detach(), watched.no_gradient, moved, points)

    def _attack_some(
        self, chosen: Tensor, x: Tensor, y: Tensor, target: Tensor, keys: Key
    ) -> Tensor:
        """The images, with at least the `chosen` ones attacked."""
        unit = math.ceil(len(chosen) / _SIZES)
        count = unit * math.ceil(int(chosen.sum()) / unit)
        if count == 0:
            return x
        rows = chosen.int().argsort(descending=True, stable=True)[:count]
        score = self._score(self.search_model, y[rows], target[rows])
        return x.index_copy(0, rows, self.attack(score, x[rows], keys[rows]).detach())

    def _score(self, model: Logits, y: Tensor, target: Tensor | None) -> attacks.ModelScore:
        loss = attacks.cross_entropy if target is None else attacks.margin
        return attacks.ModelScore(model, y, loss=loss, target=target, soften=self.soften)


class _WatchedModel:
    """A model that notes whether an attack leaves the images `x`, and whether it gets gradients."""

    def __init__(self, model: Logits, x: Tensor) -> None:
        self._model = model
        self._x = x
        self._gradient_was_asked = False
        self.moved = x.new_zeros((), dtype=torch.bool)
        self.no_gradient = x.new_zeros(len(x), dtype=torch.bool)

    def __call__(self, z: Tensor) -> Tensor:
        if is_plain_eager():  # A tensor must not escape from a transform such as vmap.
            self._note_input(z)
        return self._model(z)

    def _note_input(self, z: Tensor) -> None:
        if z.shape != self._x.shape:
            self.moved = torch.ones_like(self.moved)
            return
        self.moved = self.moved | (z != self._x).any()
        if z.requires_grad and not self._gradient_was_asked:
            self._gradient_was_asked = True
            self.no_gradient = torch.ones_like(self.no_gradient)  # Until one arrives.
            z.register_hook(self._note_gradient)

    def _note_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.no_gradient = self.no_gradient & ~(gradient.abs() > 0).flatten(1).any(1)


def _likeliest_wrong(logits: Tensor, y: Tensor, count: int) -> tuple[Tensor, ...]:
    """Each example's likeliest wrong class, then its second, up to `count` of them."""
    wrong = logits.scatter(1, y[:, None], -math.inf)
    return wrong.topk(min(count, logits.shape[1] - 1)).indices.unbind(1)
