"""Choosing the quick form of a model for a step's passes, and the precisions that could pay."""

from functools import partial

import torch
from torch import Tensor

from .. import random, tree
from ..models import Model
from ..models.logits import tensor_of
from ..models.stateless.functional import ModuleApply
from ..speed.check import contrast
from ..speed.precision import AttackPrecision
from ..speed.quick import PLAIN, Form, Kernels, Response, Survey, quicken
from ..torch_internals.hardware import cpu_has_bfloat16
from ..tree import Tree
from ..tree.types import Weights
from ._execution import Execution

Shape = tuple[int, ...]

_IMAGES = 6
"""Enough for sound batch statistics, and divisible among augmentation splits."""

_IMAGES_FOR_BLOCKS = 2
"""Such models are large, and their kernels take no statistics."""

_FEWEST_ON_A_GPU = 2**26
"""Multiplications for each image. A smaller model waits on launches, and casts add to those."""


class Tuning:
    """What suits a model for each shape of image. It is found once, and rests on no timing."""

    def __init__(self, model: Model, execution: Execution) -> None:
        self._model = model
        self._in_float32 = execution.precision.lower() == "float32"
        self._has_forms = execution.tuned and self._in_float32
        self._forms: dict[Shape, Form] = {}
        self._surveys: dict[Shape, Survey] = {}

    def form(self, shape: Shape, device: torch.device) -> Form:
        if not (self._has_forms and device.type == "cpu"):
            return PLAIN
        if shape not in self._forms:
            kernels = self._survey(shape, device).kernels
            self._forms[shape] = _tuned_form(self._model, shape, kernels) if kernels else PLAIN
        return self._forms[shape]

    def lower_precisions(self, shape: Shape, device: torch.device) -> list[AttackPrecision]:
        """On a CPU only linear layers gain. The tuned convolutions save more multiplications."""
        if not self._in_float32:
            return []
        survey = self._survey(shape, device)
        if device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return ["bfloat16"] if has_bfloat16 and survey.total >= _FEWEST_ON_A_GPU else []
        precisions: list[AttackPrecision] = []
        if survey.kernels == "blocks" and self.form(shape, device).blocks:
            precisions.append("int8")
        if survey.kernels == "blocks" and cpu_has_bfloat16():
            precisions.append("bfloat16")
        return precisions

    def _survey(self, shape: Shape, device: torch.device) -> Survey:
        if shape not in self._surveys:
            model, key = self._model, random.key(0, device)
            params, buffers = tree.map(lambda t: t.to(device), (model.params, model.buffers))
            x = random.uniform(key, (2, *shape)).to(tree.leaves(params)[0].dtype)
            self._surveys[shape] = Survey(partial(model.apply, params, buffers, key=key), x)
        return self._surveys[shape]


def _tuned_form(model: Model, shape: Shape, kernels: Kernels) -> Form:
    """The form for images of this shape.

    It is checked at the model's own weights and on fixed images, so that a resumed run makes the
    same choice as the run that it continues.
    """
    params, buffers = tree.map(Tensor.cpu, (model.params, model.buffers))
    key = random.key(0, "cpu")
    count = _IMAGES_FOR_BLOCKS if kernels == "blocks" else _IMAGES
    x = random.uniform(key, (count, *shape)).to(tree.leaves(params)[0].dtype)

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

    form = quicken(respond, kernels=kernels)
    if kernels == "blocks" and not form.blocks:
        return PLAIN  # They could not be built, and fusing has nothing to gain here.
    # A block that is computed again would be computed outside the form. The passes above have
    # shown whether the model has one.
    if isinstance(model.apply, ModuleApply) and model.apply.recomputes:
        return PLAIN
    return form


def _as_vector(tensors: Weights) -> Tensor:
    """All the entries, after a zero that stands in for a model with no buffers."""
    return torch.cat([torch.zeros(1), *(t.flatten().float() for t in tensors.values())])
