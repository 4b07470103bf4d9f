"""Making sure that the attack of a step can act, and acts within its radius."""

import logging

import torch
from torch import Tensor

from .._support.errors import InputError
from .._torch.tracing import assert_on_device, is_plain_eager, is_transformed
from ..attacks._call import SLACK
from ..models import Model
from ..models._door import CUT, input_gradient
from ..tree._types import Batch

log = logging.getLogger("fnrobust")

_NORMALISED = (
    "The attack clipped its images to [0, 1], but they lay outside that{}. Normalise inside the "
    "model, and not in the data or in `augment`, so that the radius is in pixels."
)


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
