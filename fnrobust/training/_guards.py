"""Making sure that a step can train each weight, and that its attack acts within its radius."""

import logging
from itertools import accumulate
from weakref import WeakSet

import torch
from torch import Tensor

from .. import random
from ..attacks.call import SLACK
from ..errors import InputError
from ..models import Model, Normalized
from ..models.door import CUT, input_gradient
from ..models.logits import tensor_of
from ..models.stateless.functional import Run
from ..torch_internals.tracing import assert_on_device, is_plain_eager, is_transformed
from ..tree.types import Batch
from ..words import counted

log = logging.getLogger("fnrobust")

_NORMALISED = (
    "The attack clipped its images to [0, 1], but they lay outside that{}. Normalise inside the "
    "model, and not in the data or in `augment`, so that the radius is in pixels."
)

_IMAGES = 12
"""In a trial pass. They are enough for batch statistics, and divide among augmentation splits."""

_MOST_NAMES = 24

_examined: WeakSet[Run] = WeakSet()


def check_reached(model: Model, x: Tensor, *, quiet: bool = False) -> None:
    """Name the trainable weights that the logits do not depend on, and refuse if all are such.

    The others are only named, since they may lie on a branch that later images take.
    """
    if not isinstance(model.apply, Run) or model.apply in _examined:
        return
    unreached = list(model.params)
    for images in x.split(_IMAGES):
        try:
            unreached = unreached and _unreached(model, images, unreached)
        except Exception:  # It needs the whole batch, or the step will fail and say why.
            return
    listed = _listed(unreached, model)
    if len(unreached) == len(model.params):
        raise InputError(
            "No trainable weight gets a gradient, so nothing would be learnt. The logits do not "
            f"depend on these, or they are detached or used under torch.no_grad(): {listed}."
        )
    _examined.add(model.apply)
    if unreached and not quiet:
        log.warning(
            "The first batch gives no gradient to %s: %s. If the logits never depend on a weight, "
            "as with an auxiliary head, only weight decay changes it, so freeze it.",
            counted(len(unreached), "trainable tensor"),
            listed,
        )


def _unreached(model: Model, x: Tensor, names: list[str]) -> list[str]:
    """Those of `names` that have no place in the graph. A gradient of zero is no sign of that."""
    leaves = {name: model.params[name].detach().requires_grad_() for name in names}
    key = random.key(0, x.device)
    with torch.enable_grad(), random.forked(key, x.device):
        output, _ = model.apply({**model.params, **leaves}, model.buffers, x, train=True, key=key)
        total = tensor_of(output, x).sum()
        if not total.requires_grad:
            return names
        grads = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
    return [name for name, grad in zip(names, grads, strict=True) if grad is None]


def _listed(names: list[str], model: Model) -> str:
    """The names as `freeze` takes them. Of many, a part that has no others stands for its own."""
    if len(names) > _MOST_NAMES:
        reached = {part for name in model.params.keys() - names for part in _parts(name)}
        names = [next(part for part in _parts(name) if part not in reached) for name in names]
    if isinstance(model.apply, Run) and isinstance(model.apply.module, Normalized):
        names = [name.removeprefix("model.") for name in names]
    return ", ".join(dict.fromkeys(names))


def _parts(name: str) -> list[str]:
    """Such as a, a.b and a.b.c."""
    return list(accumulate(name.split("."), "{}.{}".format))


def check_gradient(model: Model, x: Tensor) -> None:
    """Refuse a model through which an attack could not see. This waits for the device."""
    reason, finite = input_gradient(model, x)
    if reason is not None:
        raise _blind(reason)
    if not finite:
        log.warning(
            "The model's gradient is not finite at some pixels. The attack follows the rest, and "
            "so may be weaker than it should be."
        )


def check_connected(x: Tensor, logits: Tensor) -> None:
    """The part of that check which needs no values, and so suits every pass."""
    x = x.view_as(x) if torch.compiler.is_compiling() else x  # It misreads the input of a vjp.
    if x.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
        raise _blind(CUT)


def check_images(batch: Batch, may_wait: bool) -> None:
    """Refuse images that lay outside [0, 1] before the attack, and inside it afterwards.

    Only an attack knows its box, and ours check it. This catches any other that clips.
    """
    if batch.x_adv is None or is_transformed():
        return
    extremes = torch.stack([*batch.x.aminmax(), *batch.x_adv.aminmax()]).view(2, 2)
    outside = (extremes - 0.5).abs().amax(1) > 0.5 + SLACK
    sound = outside[0] <= outside[1]
    if not (is_plain_eager() and (may_wait or sound.is_cpu)):
        assert_on_device(sound, _NORMALISED.format(""))
    elif not sound:
        raise InputError(_NORMALISED.format(", from {:.6g} to {:.6g}".format(*extremes[0])))


def _blind(reason: str) -> InputError:
    return InputError(
        f"The attack follows the gradient, but would learn nothing from this model: {reason}. "
        "To freeze a part, use `model.freeze` or `requires_grad_(False)`, which the gradient of "
        "the image still passes through."
    )
