"""Refusing an objective whose memory of each image would not line up with the image."""

import torch

from ..errors import InputError
from ..training import StatefulObjective
from ._plan import Plan

_MOVING = ("pad", "resized_crop", "flip", "vertical_flip", "rotation")


def check_alignment(plan: Plan) -> None:
    """The memory stays as it was stored, while augmentation moves the pixels at each visit."""
    objective, augment = plan.parts.objective, plan.experiment.loader.augment
    if not isinstance(objective, StatefulObjective) or not objective.memory or objective.unaligned:
        return
    moving = [name for name in _MOVING if getattr(augment, name)]
    if augment.policy != "none":
        moving.append("policy")
    if augment.mixes:
        moving.append("mixup" if augment.mixup else "cutmix")
    for name, first in objective.memory(plan.sizes).items():
        if moving and torch.as_tensor(first).shape[-2:] == plan.shape[-2:]:
            raise InputError(
                f"The objective keeps {name!r} for each pixel of each example, but "
                f"augment.{moving[0]} moves the pixels anew at each visit, so the two would not "
                "line up. Turn that augmentation off. If the method does not need them to line up, "
                "as FGSM-PGI does not, pass unaligned=True to its StatefulObjective."
            )
