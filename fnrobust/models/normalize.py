"""Input normalisation, as a part of the model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import InputError, choose

Statistics = tuple[tuple[float, ...], tuple[float, ...]]

_NAMED: dict[str, Statistics | None] = {
    "none": None,
    "half": ((0.5,), (0.5,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "cifar-li": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar10-trojanzoo": (
        (0.49139968, 0.48215827, 0.44653124),
        (0.24703233, 0.24348505, 0.26158768),
    ),
}


DEEPMIND: dict[int, Statistics] = {
    10: ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    100: ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}
"""What DeepMind's networks were trained with, by the number of CIFAR's classes."""


def normalization(name: str) -> Statistics | None:
    """The mean and standard deviation with this name, or written as `0.5,0.5,0.5/0.2,0.2,0.2`.

    The names are none, half, imagenet, cifar10 and cifar100 (Debenedetti et al.), cifar-li
    (Li et al., for both CIFAR sets) and cifar10-trojanzoo.
    """
    if "/" not in name:
        return choose("normalisation", name, _NAMED)
    try:
        mean, std = (tuple(map(float, part.split(","))) for part in name.split("/"))
    except ValueError:
        raise InputError(
            f"Write a normalisation as MEAN/STD, such as 0.5,0.5,0.5/0.2,0.2,0.2, not {name!r}."
        ) from None
    return mean, std


def statistics_as_text(statistics: Statistics) -> str:
    """MEAN/STD, from which `normalization` gives the same numbers."""
    return "/".join(",".join(map(repr, values)) for values in statistics)


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Normalized(nn.Module):
    """`model((x − mean)/std)`, with the keys `normalize.mean`, `normalize.std` and `model.*`."""

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.normalize = Normalize(mean, std)
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(self.normalize(x))

    @property
    def statistics(self) -> Statistics:
        """The mean and the standard deviation."""
        mean, std = self.normalize.mean, self.normalize.std
        return tuple(mean.flatten().tolist()), tuple(std.flatten().tolist())

    def no_weight_decay(self) -> set[str]:
        """The network's own list of names that take no decay, as they are called here."""
        return {f"model.{name}" for name in getattr(self.model, "no_weight_decay", set)()}


def network_of(module: nn.Module) -> nn.Module:
    """The module without its normalisation."""
    return module.model if isinstance(module, Normalized) else module
