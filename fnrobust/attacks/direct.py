"""Attacking a model in one call, for a loop of the user's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..models import Admitted, admit
from ..words import counted
from ._losses import cross_entropy
from .call import NOT_FINITE, Attack, ordinary, warn, with_ordinary_tensors
from .score import RIGHT_CALL, Loss, ModelScore


def perturb(
    attack: Attack,
    model: Callable[[Tensor], Any],
    x: Tensor,
    y: Tensor,
    *,
    seed: int | None = None,
    loss: Loss = cross_entropy,
) -> Tensor:
    """The images `x`, attacked so that `model` gets their labels `y` wrong.

    A module is attacked in inference mode. Its own mode, its running statistics and its weights'
    gradients are left as they were. This also works under `torch.no_grad()` and
    `torch.inference_mode()`.

    Args:
        attack: Such as `attacks.pgd(attacks.linf(8 / 255), steps=10)`.
        model: A module or a function, from images to logits.
        x: Images as floats, on the model's device.
        y: Class numbers, or soft labels.
        seed: Of the attack's random draws. By default it is drawn from torch's global generator,
            so each call has new noise, and `torch.manual_seed` repeats a loop. With a seed, that
            generator is left as it was.
        loss: `loss(logits, y)` for each example, which the attack maximises.
    """
    if isinstance(attack, torch.nn.Module) or not callable(attack) or not isinstance(x, Tensor):
        raise TypeError(RIGHT_CALL)
    if not x.is_floating_point():
        raise InputError(f"An attack needs images as floats, but these are {x.dtype}.")
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    key = random.key(seed, x.device)
    with torch.inference_mode(False), torch.enable_grad(), random.forked(key, x.device):
        x, y = x.detach().clone(), ordinary(torch.as_tensor(y, device=x.device))
        if not len(x):
            return x
        admitted = attackable(model, x[:2], copy=False)
        _check_labels(y, len(x), admitted.classes)

        def logits(z: Tensor) -> Tensor:
            if z.requires_grad and torch.is_grad_enabled():
                if admitted.no_gradient:
                    raise InputError(
                        f"A gradient attack cannot move this model's images: "
                        f"{admitted.no_gradient}. Square needs no gradient."
                    )
                if not admitted.finite:
                    warn(NOT_FINITE)
            return admitted(z)

        labels = y[:, 0] if y.shape[1:] == (1,) else y
        score = ModelScore(logits, labels.long() if labels.ndim == 1 else labels, loss=loss)
        return attack(score, x, ordinary(key)).detach()


def attackable(model: Callable[[Tensor], Any], x: Tensor, *, copy: bool = True) -> Admitted:
    """`admit`, which also takes a function that holds weights made in inference mode."""
    admitted = admit(model, x, copy=copy)
    if admitted.no_gradient and not isinstance(model, torch.nn.Module) and callable(model):
        mended = admit(partial(with_ordinary_tensors, model), x)
        return admitted if mended.no_gradient else mended
    return admitted


def _check_labels(y: Tensor, count: int, classes: int) -> None:
    if y.shape == (count, classes):
        return
    if y.shape not in ((count,), (count, 1)) or ((y < 0) | (y >= classes) | (y != y.long())).any():
        raise InputError(
            f"y must hold a class number below {classes}, or a soft label, for each image. It has "
            f"the shape {tuple(y.shape)}, for {counted(count, 'image')}, and values such as "
            f"{y.flatten().unique()[-3:].tolist()}."
        )
