"""Choosing the quick form of a model for a step's passes on a CPU."""

from functools import partial

import torch
from torch import Tensor

from .. import random, tree
from ..models import Model
from ..models.logits import tensor_of
from ..models.stateless.functional import ModuleApply
from ..speed.check import contrast
from ..speed.quick import PLAIN, Form, Response, Survey, quicken
from ..tree import Tree
from ..tree.types import Weights

_IMAGES = 6
"""Enough for sound batch statistics, and divisible among augmentation splits."""


def tuned_form(model: Model, shape: tuple[int, ...]) -> Form:
    """The form for images of this shape.

    It is checked at the model's own weights and on fixed images, so that a resumed run makes the
    same choice as the run that it continues.
    """
    params, buffers = tree.map(Tensor.cpu, (model.params, model.buffers))
    key = random.key(0, "cpu")
    x = random.uniform(key, (_IMAGES, *shape)).to(tree.leaves(params)[0].dtype)

    def run(weights: Weights, z: Tensor, train: bool = False) -> tuple[Tensor, Weights]:
        output, new_buffers = model.apply(weights, buffers, z, train=train, key=key)
        return tensor_of(output, z), new_buffers

    def respond(form: Form) -> Response:
        """The values and gradients of a pass of the attack, and of a pass of the loss."""

        def attack_pass(z: Tensor) -> tuple[Tensor, Tensor]:
            logits, _ = form.fixed()(run, params, z)
            return contrast(logits), logits

        def training_pass(weights: Weights) -> tuple[Tensor, Tree]:
            logits, new_buffers = form(run, weights, x, True)
            return contrast(logits), (logits, new_buffers)

        _, attack_logits, x_grad = tree.value_and_grad(attack_pass, x)
        _, (training_logits, new_buffers), grads = tree.value_and_grad(training_pass, params)
        return [attack_logits, training_logits, _as_vector(new_buffers)], [
            x_grad,
            _as_vector(grads),
        ]

    if not Survey(partial(run, params), x[:2]).wants_kernels:
        return PLAIN
    form = quicken(respond, kernels=True)
    # A block that is computed again would be computed outside the form. The passes above have
    # shown whether the model has one.
    if isinstance(model.apply, ModuleApply) and model.apply.recomputes:
        return PLAIN
    return form


def _as_vector(tensors: Weights) -> Tensor:
    """All the entries, after a zero that stands in for a model with no buffers."""
    return torch.cat([torch.zeros(1), *(t.flatten().float() for t in tensors.values())])
