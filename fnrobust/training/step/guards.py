"""Making sure that a step can train each weight, and that its attack acts within its radius."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from weakref import WeakSet

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...models import Model, Normalized
from ...models.checked import NO_INPUT_GRADIENT, input_gradient
from ...models.logits import tensor_of
from ...models.stateless.functional import ModuleApply
from ...threats import SLACK
from ...torch_internals.tracing import assert_on_device, is_plain_eager, is_transformed
from ...tree.types import Batch
from ...words import counted

log = logging.getLogger("fnrobust")

_NORMALISED = (
    "The attack clipped its images to [0, 1], but they lay outside that{}. Normalise inside the "
    "model, and not in the data or in `augment`, so that the radius is in pixels."
)

_IMAGES = 12
"""In a trial pass. They are enough for batch statistics, and divide among augmentation splits."""

_MOST_NAMES = 24

_examined: WeakSet[ModuleApply] = WeakSet()
"""The models whose weights have been checked. A run makes several trainers, but warns once."""


class ModelChecks:
    """The checks of a model that wait for the device. Each is made once, and only while active."""

    def __init__(self) -> None:
        self.active = False
        self._weights_checked = False
        self._gradient_checked = False

    @contextmanager
    def activated(self) -> Iterator[None]:
        self.active = True
        try:
            yield
        finally:
            self.active = False

    def check_weights(self, model: Model, x: Tensor, *, quiet: bool) -> None:
        if self.active and not self._weights_checked:
            _check_weights(model, x, quiet=quiet)
            self._weights_checked = True

    def check_input_gradient(self, model: Model, x: Tensor) -> None:
        if self.active and not self._gradient_checked:
            _check_input_gradient(model, x)
            self._gradient_checked = True


def _check_weights(model: Model, x: Tensor, *, quiet: bool) -> None:
    """Name the trainable weights that the logits do not depend on, and refuse if all are such.

    The others are only named, since they may lie on a branch that later images take.
    """
    if not isinstance(model.apply, ModuleApply) or model.apply in _examined:
        return
    unreached = list(model.params)
    for images in x.split(_IMAGES):
        if not unreached:
            break
        try:
            unreached = _unreached(model, images, unreached)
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
    """The names as `freeze` takes them. If they are many, wholly unreached layers are named."""
    if len(names) > _MOST_NAMES:
        reached = {part for name in model.params.keys() - names for part in _prefixes(name)}
        names = [next(part for part in _prefixes(name) if part not in reached) for name in names]
    if isinstance(model.apply, ModuleApply) and isinstance(model.apply.module, Normalized):
        names = [name.removeprefix("model.") for name in names]
    return ", ".join(dict.fromkeys(names))


def _prefixes(name: str) -> list[str]:
    """Such as a, a.b and a.b.c."""
    return list(accumulate(name.split("."), "{}.{}".format))


def _check_input_gradient(model: Model, x: Tensor) -> None:
    """Refuse a model through which an attack could not see."""
    reason, finite = input_gradient(model, x)
    if reason is not None:
        raise _no_gradient_error(reason)
    if not finite:
        log.warning(
            "The model's gradient is not finite at some pixels. The attack follows the rest, and "
            "so may be weaker than it should be."
        )


def check_connected(x: Tensor, logits: Tensor) -> None:
    """Refuse logits that have no gradient for `x`. This reads no values, so every pass does it."""
    if torch.compiler.is_compiling():  # It misreads the input of a vjp, but not a view of that.
        x = x.view_as(x)
    if x.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
        raise _no_gradient_error(NO_INPUT_GRADIENT)


def check_images(batch: Batch, *, may_wait: bool) -> None:
    """Refuse images that lay outside [0, 1] before the attack, and inside it afterwards.

    Only an attack knows its box, and ours check it. This catches any other that clips.
    """
    if batch.x_adv is None or is_transformed():
        return
    extremes = torch.stack([*batch.x.aminmax(), *batch.x_adv.aminmax()]).view(2, 2)
    clean_outside, attacked_outside = ((extremes - 0.5).abs().amax(1) > 0.5 + SLACK).unbind()
    was_clipped = clean_outside & ~attacked_outside
    can_read = is_plain_eager() and (may_wait or was_clipped.is_cpu)
    if not can_read:
        assert_on_device(~was_clipped, _NORMALISED.format(""))
    elif was_clipped:
        low, high = extremes[0]
        raise InputError(_NORMALISED.format(f", from {low:.6g} to {high:.6g}"))


def _no_gradient_error(reason: str) -> InputError:
    return InputError(
        f"The attack follows the gradient, but would learn nothing from this model: {reason}. "
        "To freeze a part, use `model.freeze` or `requires_grad_(False)`, which the gradient of "
        "the image still passes through."
    )
