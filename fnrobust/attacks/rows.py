"""Arithmetic on each example of a batch, whatever the shape and layout of one example."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..tree import Scalar
from ..tree.types import Key

TINY = 1e-12


def axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, x.ndim))


def wide(values: Tensor, x: Tensor) -> Tensor:
    """One value for each example, shaped to broadcast against `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 1))


def total(x: Tensor) -> Tensor:
    """Each example's sum, shaped to broadcast against `x`."""
    return x.sum(axes(x), keepdim=True)


def largest(x: Tensor) -> Tensor:
    """Each example's maximum, shaped to broadcast against `x`."""
    return x.amax(axes(x), keepdim=True)


def over_channels(x: Tensor) -> Tensor:
    """The sum at each position of images (N×1×H×W). Other inputs have no channels to sum."""
    return x.sum(1, keepdim=True) if x.ndim >= 4 else x


def pick(chosen: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The examples of `a` where `chosen` holds, and those of `b` elsewhere."""
    return torch.where(wide(chosen, a), a, b)


def exceeds(a: Tensor, b: Tensor) -> Tensor:
    """a > b as 0.0 and 1.0. On a CPU, arithmetic on booleans is several times slower."""
    return (a - b).sign().relu()


def keys_for(key: Key, x: Tensor) -> Key:
    """A key for each example, from one key or from as many as there are examples."""
    return random.split(key, x.shape[0]) if key.ndim == 0 else key


def per_example(value: Scalar, x: Tensor, name: str) -> Scalar:
    """A setting, shaped to broadcast against `x`. With one axis, it has a value for each row."""
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    features = x.ndim == 2 and value.shape[0] == x.shape[1] != x.shape[0]
    if value.ndim == 1 and not features:
        shaped = wide(value, x)
    else:
        shaped = value[(None,) * max(x.ndim - value.ndim, 0)]
    if shaped.ndim != x.ndim or any(
        length not in (1, full) for length, full in zip(shaped.shape, x.shape, strict=True)
    ):
        raise InputError(
            f"{name} has the shape {tuple(value.shape)}, which does not fit images of shape "
            f"{tuple(x.shape)}. Give one number, one for each image, or a shape that broadcasts, "
            "such as C×1×1 for the channels."
        )
    return shaped.to(x.device, x.dtype)


def bisect(
    amount: Callable[[Tensor], Tensor], wanted: Tensor | float, high: Tensor, *, halvings: int
) -> tuple[Tensor, Tensor]:
    """Bracket the level between 0 and `high` at which a decreasing `amount` falls to `wanted`.

    A fixed number of passes costs far less than sorting, and fuses into one kernel.
    """
    low = torch.zeros_like(high)
    for i in range(1, halvings + 1):
        middle = torch.add(low, high, alpha=0.5**i)
        low = torch.where(amount(middle) > wanted, middle, low)
    return low, torch.add(low, high, alpha=0.5**halvings)


def blend(
    more: Tensor, less: Tensor, above: Tensor, below: Tensor, wanted: Tensor | float
) -> Tensor:
    """The mixture of two points, with the amounts `above` and `below`, that has `wanted`."""
    return torch.lerp(less, more, ((wanted - below) / (above - below).clamp_min(1e-30)).clamp(0, 1))
