"""What a model and a method compute, as a few numbers, so that a change to either is noticed.

A method is a function, which has no description to store. So it takes four steps with a small
stand-in for the model, which is smooth and works in float64 so that rounding hardly matters.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import random, tree
from ..models import Model
from ..training import Batch, Method, State, make_trainer
from ..training.precision import scale_gradient
from ..tree.types import Weights
from ._plan import Plan

Figures = dict[str, list[float]]

OPTIMISER = "the optimiser"

_SETTING = 0.03
"""Stands in for every setting, since schedules are compared by themselves."""

_GRADIENT_SCALES = (0.0, 1.0, 1.0, 1000.0)
"""Weight decay shows in the first step, momentum in the third, and clipping in the last."""

_HIDDEN = 8


def model_figures(plan: Plan, state: State) -> list[float]:
    """Some logits of the state's weights, for two fixed images."""
    key, like = random.key(0, state.key.device), tree.leaves(state.params)[0]
    x = random.uniform(key, (2, *plan.shape)).to(like.dtype)
    with torch.no_grad(), random.forked(random.key(0), like.device):
        return plan.model.apply(state.params, state.buffers, x)[0][:, :16].flatten().tolist()


def method_figures(plan: Plan) -> Figures:
    """Figures of each part of the method, or none if the stand-in does not suit the method."""
    try:
        with random.forked(random.key(0), plan.world.device):
            return _stepped(plan)
    except Exception:  # It may need the real model's layers, or a real batch.
        return {}


def _stepped(plan: Plan) -> Figures:
    def method(**settings: Any) -> Method:
        built = plan.own_method(**settings)
        return built._replace(augment=None, gradient_hook=None, preconditioner=None)

    key, stand_in = random.key(0, plan.world.device), _StandIn(plan)
    count = 4 * plan.experiment.loader.augment.splits
    trainer = make_trainer(stand_in.model, method, sizes=plan.sizes._replace(examples=count))
    state = trainer.init(key, **dict.fromkeys(plan.settings(0), _SETTING))
    rows = torch.arange(count, device=key.device)
    x = 0.5 + 1e-3 * random.normal(key, (count, *plan.shape))
    batch = Batch(x, rows % plan.classes, rows).at(rows)
    attack, loss, updates, averages = (list[Tensor]() for _ in range(4))
    for stand_in.scale in _GRADIENT_SCALES:
        new, metrics = trainer.step(state, batch if plan.width == 1 else (batch, batch))
        if not loss:
            loss = [metrics["loss"], metrics.get("perturbed_loss", metrics["loss"])]
            attack = [torch.tensor(len(stand_in.path)), *stand_in.path[:64]]
        updates.append(_distance(new.params, state.params))
        if new.ema is not None:
            averages.append(_distance(new.ema[0], new.params) / updates[-1].clamp_min(1e-30))
        state = new
    found = {"the attack or its radius": attack, "the loss": loss, OPTIMISER: updates}
    found["the average of the weights"] = averages[1:2]
    return {name: [float(each) for each in values] for name, values in found.items()}


def _distance(a: Weights, b: Weights) -> Tensor:
    return tree.norm(tree.map(torch.sub, a, b))


class _StandIn:
    """A model with the real one's input, output and names of parameters, and little work.

    Attributes:
        path: How far from grey the images were, in each pass for their gradient and for the loss.
    """

    def __init__(self, plan: Plan) -> None:
        keys = random.split(random.key(1, plan.world.device), 3)
        pixels, self.scale = math.prod(plan.shape), 1.0
        self._first = random.normal(keys[0], (pixels, _HIDDEN)).double() * 8 / pixels
        self._second = random.normal(keys[1], (_HIDDEN, plan.classes)).double()
        self._offset = random.normal(keys[2], (_HIDDEN,)).double()
        self.path: list[Tensor] = []
        shapes = {name: [min(n, 2) for n in p.shape] for name, p in plan.model.params.items()}
        params = {
            name: torch.linspace(0.5, 1.5, math.prod(shape)).view(shape).to(self._first)
            for name, shape in shapes.items()
        }
        self.model = Model(params, {}, self._apply)

    def _apply(self, params: Weights, buffers: Weights, x: Tensor, **how: Any) -> Any:
        offsets = x.double().flatten(1) - 0.5
        if torch.is_grad_enabled() and (x.requires_grad or how.get("train")):
            self.path.append(
                offsets.detach().square().mean().sqrt() + bool(how.get("train")) * 1e-3
            )
        weights = torch.cat([params[name].flatten() for name in sorted(params)])
        gain = 1 + scale_gradient(weights, weights.new_tensor(self.scale)).sin().mean()
        hidden = (offsets @ self._first + self._offset).tanh()
        logits = (gain * hidden @ self._second).to(x.dtype)
        return (logits, hidden.to(x.dtype)) if how.get("features") else logits, buffers
