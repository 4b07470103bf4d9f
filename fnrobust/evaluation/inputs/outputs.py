"""What a model's outputs are. Logits are attacked as they are, and probabilities as their logits.

Labels and saturated outputs do not say how near an image is to the boundary. No search can follow
them, so they are refused.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...rows import per_row

Logits = Callable[[Tensor], Tensor]
"""A model, from N images to N×K outputs."""

_NOISY = 8  # Images with noise in them, which show how the outputs change.
_FEWEST_SATURATED = 3
_SATURATED_SHARE = 0.1
_TINY = torch.finfo(torch.float32).tiny

_LABELS = (
    "The model gives labels alone ({form}), and every attack here needs a score for each class. "
    "Have it return its logits, without the final argmax, threshold or one-hot encoding."
)
_SATURATED = (
    "The model's outputs are saturated: {sign}, so they hide how near an image is to another "
    "class, and attacks would overrate the model. Have it return its logits, without the final "
    "{layer}."
)


class Outputs(NamedTuple):
    """What a model's outputs are.

    Attributes:
        squashed_by: "softmax" or "sigmoid" if they are probabilities.
        constant: They were the same for every image.
        fault: Why no search can follow them, or None.
    """

    squashed_by: str | None = None
    constant: bool = False
    fault: str | None = None

    def as_logits(self, outputs: Tensor) -> Tensor:
        """Undo a final softmax or sigmoid, which keeps the order of the classes."""
        if self.squashed_by is None:
            return outputs
        probabilities = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        logits = probabilities.clamp_min(_TINY).log()
        if self.squashed_by == "sigmoid":
            return logits - (1 - probabilities).clamp_min(_TINY).log()
        return logits

    def fault_in(self, largest: Tensor) -> str | None:
        """Why `as_logits` cannot recover the logits behind these outputs, if it cannot."""
        lost = largest < _TINY
        if self.squashed_by == "sigmoid":
            lost |= largest >= 1
        if self.squashed_by is None or not lost.any():
            return None
        return _SATURATED.format(sign="some probabilities are 0 or 1", layer=self.squashed_by)


@torch.no_grad()
def inspect_outputs(model: Logits, x: Tensor) -> Outputs:
    """Find out from some images. Raises `InputError` if not even a class can be read from them."""
    given = _varied_outputs(model, x)
    _check_single_column(model, x, given)
    outputs = given.float()
    if not len(outputs):
        return Outputs()
    ordered = outputs.sort(dim=1, descending=True).values
    constant = bool((outputs == outputs[0]).all())
    one_hot = (ordered[:, 0] == 1).all() and (ordered[:, 1:] == 0).all()
    only_order_changes = not constant and (ordered == ordered[0]).all()
    if one_hot or only_order_changes:
        return Outputs(fault=_LABELS.format(form="one-hot rows"))
    if constant:
        return Outputs(constant=True)
    squashed_by = _squashed_by(model, x, outputs)
    if squashed_by is None and _is_saturated(ordered):
        sign = "for many images they stop at the same limit"
        return Outputs(fault=_SATURATED.format(sign=sign, layer="softmax, tanh or clamp"))
    return Outputs(squashed_by)


@torch.no_grad()
def check_single_output(model: Logits, x: Tensor) -> None:
    """Refuse a checked model whose one number for each image is a label or a probability."""
    _check_single_column(model, x, _varied_outputs(model, x))


def _varied_outputs(model: Logits, x: Tensor) -> Tensor:
    """The finite outputs for each distinct image, and for some with ever more noise in them."""
    sums = x.flatten(1).double().sum(1)
    repeats_an_earlier = (sums[:, None] == sums).tril(-1).any(1)
    base = x[torch.arange(_NOISY, device=x.device) % len(x)]
    noise = random.uniform(random.key(0, x.device), base.shape)
    shares = per_row(torch.linspace(0.2, 1, _NOISY, device=x.device), base)
    outputs = model(torch.cat([x[~repeats_an_earlier], base.lerp(noise, shares)]))
    return outputs[outputs.isfinite().all(1)]


def _check_single_column(model: Logits, x: Tensor, outputs: Tensor) -> None:
    """Refuse one number z for each image, which is read as the logits [0, z], if it is no logit."""
    if outputs.shape[1] != 2 or outputs[:, 0].any():
        return
    numbers = outputs[:, 1].float()
    whole = (numbers == numbers.round()).all() and numbers.any()
    if whole or not outputs.is_floating_point():
        raise InputError(_LABELS.format(form="a class number for each image"))
    if len(numbers.unique()) > 1 and _squashed_by(model, x, outputs.float()):
        raise InputError(
            "The model gives one probability for each image, but one number is read as a logit, "
            "which changes class at 0. Have it return that logit, without the final sigmoid."
        )


def _squashed_by(model: Logits, x: Tensor, outputs: Tensor) -> str | None:
    """The last layer, if the outputs are probabilities even for absurd images."""

    def layer_of(outputs: Tensor) -> str | None:
        if (outputs < -1e-5).any():
            return None
        sums = outputs.sum(1)
        if sums.max() - sums.min() < 0.01 * sums.max():  # They may be percentages, or rounded.
            return "softmax"
        return "sigmoid" if (outputs <= 1 + 1e-5).all() else None

    if layer_of(outputs) is None:
        return None
    with suppress(Exception):  # The model may refuse them.
        absurd = model(torch.cat([1000 * x - 500, 500 - 1000 * x])).float()
        outputs = torch.cat([outputs, absurd[absurd.isfinite().all(1)]])
    return layer_of(outputs)


def _is_saturated(ordered: Tensor) -> bool:
    """Whether many rows of sorted outputs have their leading classes at a common limit."""
    at_top = ordered == ordered.max()
    at_bottom = ordered == ordered.min()
    saturated = at_top[:, 1] | (at_top[:, 0] & at_bottom[:, 1])
    if ordered.shape[1] > 2:
        saturated |= at_bottom[:, 1]
    return int(saturated.sum()) >= max(_FEWEST_SATURATED, _SATURATED_SHARE * len(ordered))
