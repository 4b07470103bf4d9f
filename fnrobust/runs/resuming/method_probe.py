"""The probe of a method: four steps with a small stand-in for the model.

A step of the real model would not do. ReLU and the sign of an attack's step magnify rounding, so
its result differs between machines by more than a changed option would. The stand-in is smooth,
and works in float64.

Stored runs hold these outputs, so what is computed here must stay as it is.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ... import random, tree
from ...models import Model
from ...training import Batch, Method, make_trainer
from ...training.loss_scale import scale_gradient
from ...tree.types import Weights
from .._setup import Setup

OPTIMISER = "the optimiser"

SETTING = 0.03
"""Stands in for every setting, since schedules are compared by themselves."""

_GRADIENT_SCALES = (0.0, 1.0, 1.0, 1000.0)
"""Weight decay shows in the first step, momentum in the third, and clipping in the last."""

_HIDDEN = 8
_MOST_PASSES = 64


def probe_method(setup: Setup) -> dict[str, list[Tensor]]:
    """What each part of the method does, in the order of the step. Hooks have their own probes."""

    def without_hooks(**settings: Any) -> Method:
        method = setup.method_at(**settings)
        return method._replace(augment=None, gradient_hook=None, preconditioner=None)

    key = random.key(0, setup.world.device)
    count = 4 * setup.experiment.loader.augment.splits
    rows = torch.arange(count, device=key.device)
    nearly_grey = 0.5 + 1e-3 * random.normal(key, (count, *setup.shape))
    batch = Batch(nearly_grey, rows % setup.classes, rows, position=rows)
    stand_in = _StandIn(setup)
    sizes = setup.sizes._replace(examples=count)
    trainer = make_trainer(stand_in.model, without_hooks, sizes=sizes)
    state = trainer.init(key, **dict.fromkeys(setup.settings(0), SETTING))

    outputs = {}
    updates, average_lag = [], []
    for step, scale in enumerate(_GRADIENT_SCALES):
        stand_in.gradient_scale = scale
        new, metrics = trainer.step(state, batch if setup.batches_per_step == 1 else (batch, batch))
        updates.append(_distance(new.params, state.params))
        if step == 0:
            passes = torch.tensor(len(stand_in.distances))
            outputs["the attack or its radius"] = [passes, *stand_in.distances[:_MOST_PASSES]]
            outputs["the loss"] = [metrics["loss"], metrics.get("perturbed_loss", metrics["loss"])]
        if step == 1 and new.ema is not None:
            averaged, _ = new.ema
            average_lag.append(_distance(averaged, new.params) / updates[-1].clamp_min(1e-30))
        state = new
    return {**outputs, OPTIMISER: updates, "the average of the weights": average_lag}


def _distance(a: Weights, b: Weights) -> Tensor:
    return tree.norm(tree.map(torch.sub, a, b))


class _StandIn:
    """A model with the real one's input, output and names of parameters, and little work.

    Attributes:
        gradient_scale: Multiplies the gradient of the weights.
        distances: How far from grey the images were, in each pass of the attack and of the loss.
    """

    def __init__(self, setup: Setup) -> None:
        keys = random.split(random.key(1, setup.world.device), 3)
        pixels = math.prod(setup.shape)
        self._first_layer = random.normal(keys[0], (pixels, _HIDDEN)).double() * 8 / pixels
        self._second_layer = random.normal(keys[1], (_HIDDEN, setup.classes)).double()
        self._bias = random.normal(keys[2], (_HIDDEN,)).double()
        self._params = {}
        for name, real in setup.model.params.items():
            shape = [min(side, 2) for side in real.shape]
            values = torch.linspace(0.5, 1.5, math.prod(shape))
            self._params[name] = values.view(shape).to(self._first_layer)
        self.gradient_scale = 1.0
        self.distances: list[Tensor] = []

    @property
    def model(self) -> Model:
        return Model(self._params, {}, self._apply)

    def _apply(
        self,
        params: Weights,
        buffers: Weights,
        x: Tensor,
        *,
        train: bool = False,
        features: bool = False,
        **ignored: Any,
    ) -> tuple[Any, Weights]:
        offsets = x.double().flatten(1) - 0.5
        if torch.is_grad_enabled() and (x.requires_grad or train):
            distance = offsets.detach().square().mean().sqrt()
            self.distances.append(distance + 1e-3 if train else distance)  # So the mode shows too.
        weights = torch.cat([params[name].flatten() for name in sorted(params)])
        gain = 1 + scale_gradient(weights, weights.new_tensor(self.gradient_scale)).sin().mean()
        hidden = (offsets @ self._first_layer + self._bias).tanh()
        logits = (gain * hidden @ self._second_layer).to(x.dtype)
        if features:
            return (logits, hidden.to(x.dtype)), buffers
        return logits, buffers
