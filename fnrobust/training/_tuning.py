"""The quick form of a model for a step's passes."""

from functools import partial

import torch
from torch import Tensor

from .. import random, tree
from ..models import Model
from ..speed.quick import PLAIN, Form, Response, Survey, contrast, quicken
from ..tree import Tree
from ..tree.types import Weights

_IMAGES = 6  # Enough for sound batch statistics, and divisible among augmentation splits.


def tuned_form(model: Model, shape: tuple[int, ...]) -> Form:
    """The form for images of this shape on a CPU.

    It is checked at the model's own weights and on fixed images, so that a resumed run makes the
    same choice as the run that it continues.
    """
    params, buffers = tree.map(Tensor.cpu, (model.params, model.buffers))
    key = random.key(0, "cpu")
    x = random.uniform(key, (_IMAGES, *shape)).to(tree.leaves(params)[0].dtype)

    def logits(form: Form, train: bool, weights: Weights, z: Tensor) -> tuple[Tensor, Tree]:
        found, after = form(partial(model.apply, train=train, key=key), weights, buffers, z)
        return contrast(found), (found, after)

    def respond(form: Form) -> Response:
        _, (attacked, _), dx = tree.value_and_grad(partial(logits, form.fixed(), False, params), x)
        _, (trained, after), dw = tree.value_and_grad(partial(logits, form, True, z=x), params)
        return [attacked, trained, _flat(after)], [dx, _flat(dw)]

    if not Survey(partial(model.apply, params, buffers, key=key), x[:2]).wants_kernels:
        return PLAIN
    return quicken(respond, kernels=True)


def _flat(tensors: Weights) -> Tensor:
    return torch.cat([torch.zeros(1), *(t.flatten().float() for t in tensors.values())])
