"""Attacking a model in one call, for a loop of the user's own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..goals import MISCLASSIFICATION, Goal, Loss, Targeted, class_numbers
from ..models import CheckedModel, check_model
from ..searches import (
    NOT_FINITE,
    RIGHT_CALL,
    Attack,
    ModelScore,
    can_soften,
    ordinary,
    warn,
    with_ordinary_tensors,
)
from ._combine import softens


def perturb(
    attack: Attack,
    model: Callable[[Tensor], Any],
    x: Tensor,
    y: Tensor,
    *,
    seed: int | None = None,
    loss: Loss | None = None,
    goal: Goal = MISCLASSIFICATION,
    target: int | Sequence[int] | Tensor | None = None,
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
        loss: `loss(logits, y)` for each example, which the attack maximises. By default it is
            the goal's cross-entropy, or its margin if it has none.
        goal: What the attacker wants, if not a wrong class.
        target: The class that the model is to give, or one for each image. A `loss` is then called
            as `loss(logits, y, target)`. `goals.random_targets` draws some.
    """
    if isinstance(attack, torch.nn.Module) or not callable(attack) or not isinstance(x, Tensor):
        raise TypeError(RIGHT_CALL)
    if not x.is_floating_point():
        raise InputError(f"An attack needs images as floats, but these are {x.dtype}.")
    if target is not None:
        if goal != MISCLASSIFICATION:
            raise InputError("A target is a goal. Give either target or goal.")
        goal = Targeted(torch.as_tensor(target).tolist())
        loss = None if loss is None else partial(_with_target_apart, loss)
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    key = random.key(seed, x.device)
    with torch.inference_mode(False), torch.enable_grad(), random.forked(key, x.device):
        x = x.detach().clone()
        y = ordinary(torch.as_tensor(y, device=x.device))
        if not len(x):
            return x
        checked = attackable(model, x[:2], copy=False)
        are_soft = y.shape == (len(x), checked.classes) and goal.reads == "classes"
        if are_soft and isinstance(goal, Targeted):
            y, are_soft = class_numbers(y), False
        if not are_soft:
            y = goal.labels(y, len(x))
            goal.check_labels(y, checked.classes)

        def logits(z: Tensor) -> Tensor:
            if z.requires_grad and torch.is_grad_enabled():
                if checked.no_gradient:
                    raise InputError(
                        f"A gradient attack cannot move this model's images: "
                        f"{checked.no_gradient}. Square needs no gradient."
                    )
                if not checked.finite:
                    warn(NOT_FINITE)
            return checked(z)

        soften = softens(attack) and can_soften(checked, x)
        score = ModelScore(logits, y, loss=loss, goal=goal, soften=soften)
        return attack(score, x, ordinary(key)).detach()


def _with_target_apart(loss: Loss, logits: Tensor, labels_and_targets: Tensor) -> Tensor:
    return loss(logits, *labels_and_targets.unbind(1))


def attackable(model: Callable[[Tensor], Any], x: Tensor, *, copy: bool = True) -> CheckedModel:
    """`check_model`, which also takes a function that holds weights made in inference mode."""
    checked = check_model(model, x, copy=copy)
    if checked.no_gradient and not isinstance(model, torch.nn.Module) and callable(model):
        with_copies = check_model(partial(with_ordinary_tensors, model), x)
        return checked if with_copies.no_gradient else with_copies
    return checked
