"""What a model's outputs are. Logits are attacked as they are, and probabilities as their logits.

Labels and saturated outputs do not say how near an image is to the boundary. Only the attacks
for labels alone can do without that.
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
    "The model gives labels alone, and this needs a score for each class. Have it return its "
    "logits, without the final argmax or threshold. The default suite attacks by labels alone."
)
_NUMBERS = (
    "The model gives labels alone, as class numbers, which do not say how many classes there are. "
    "Have it return one-hot rows or its logits, or call fnrobust.evaluate, which knows the classes."
)
_SATURATED = (
    "The model's outputs are saturated: {sign}, so they hide how near an image is to another "
    "class, and attacks would overrate the model. Have it return its logits, without the final "
    "{layer}. If it cannot, have it return only the class, or attack that with --queries."
)


class Outputs(NamedTuple):
    """What a model's outputs are.

    Attributes:
        squashed_by: "softmax" or "sigmoid" if they are probabilities.
        constant: They were the same for every image.
        fault: Why no search can follow them, or None.
        labels: They say only which class it is.
    """

    squashed_by: str | None = None
    constant: bool = False
    fault: str | None = None
    labels: bool = False

    def slope(self, outputs: Tensor) -> Tensor | float:
        """The derivative of each output by what `as_logits` makes of it."""
        if self.squashed_by is None:
            return 1.0
        return outputs * (1 - outputs) if self.squashed_by == "sigmoid" else outputs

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
        return Outputs(fault=_LABELS, labels=True)
    if constant:
        return Outputs(constant=True)
    squashed_by = _squashed_by(model, x, outputs)
    if squashed_by is None and _is_saturated(ordered):
        sign = "for many images they stop at the same limit"
        return Outputs(fault=_SATURATED.format(sign=sign, layer="softmax, tanh or clamp"))
    return Outputs(squashed_by)


@torch.no_grad()
def class_numbers(model: Logits, x: Tensor) -> Tensor | None:
    """Some answers of a checked model, if it gives a class number for each image."""
    numbers = _single_column(_varied_outputs(model, x))
    return numbers if numbers is not None and _are_classes(numbers) else None


def _varied_outputs(model: Logits, x: Tensor) -> Tensor:
    """The finite outputs for each distinct image, and for some with ever more noise in them."""
    sums = x.flatten(1).double().sum(1)
    repeats_an_earlier = (sums[:, None] == sums).tril(-1).any(1)
    base = x[torch.arange(_NOISY, device=x.device) % len(x)]
    noise = random.uniform(random.key(0, x.device), base.shape)
    shares = per_row(torch.linspace(0.2, 1, _NOISY, device=x.device), base)
    outputs = model(torch.cat([x[~repeats_an_earlier], base.lerp(noise, shares)]))
    return outputs[outputs.isfinite().all(1)]


def _single_column(outputs: Tensor) -> Tensor | None:
    """The model's one number z for each image, if its outputs are the logits [0, z]."""
    return outputs[:, 1] if outputs.shape[1] == 2 and not outputs[:, 0].any() else None


def _are_classes(numbers: Tensor) -> bool:
    if not numbers.is_floating_point():
        return True
    return bool((numbers == numbers.round()).all() and numbers.any())


def _check_single_column(model: Logits, x: Tensor, outputs: Tensor) -> None:
    """Refuse one number for each image, if it is no logit."""
    numbers = _single_column(outputs)
    if numbers is None:
        return
    if _are_classes(numbers):
        raise InputError(_NUMBERS)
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
