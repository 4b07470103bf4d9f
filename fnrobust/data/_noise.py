"""Label noise."""

from dataclasses import replace

import numpy as np
import torch

from .. import random
from ..errors import InputError, check_range, unknown
from .loading.order import shuffled
from .source import Source

_STREAM = 0x1ABE1
_CIFAR10_CONFUSIONS = np.array([0, 1, 0, 5, 7, 3, 6, 7, 8, 1])


def with_label_noise(
    source: Source, rate: float, *, kind: str = "symmetric", seed: int = 0
) -> Source:
    """Corrupt the labels of ⌊rate · N⌋ examples, chosen uniformly (Li et al. 2024).

    Args:
        kind: "symmetric" draws a uniform class, which may be the true one. "asymmetric" is for
            CIFAR-10: bird → airplane, deer → horse, truck → automobile, cat ↔ dog.
    """
    check_range("The rate of label noise", rate, at_least=0, at_most=1)
    choice, draw = random.split(random.fold(random.key(seed), _STREAM))
    count = int(rate * len(source) + 1e-9)
    rows = shuffled(choice, torch.arange(count), len(source)).numpy()
    labels = source.labels.copy()
    if kind.lower() == "symmetric":
        labels[rows] = random.randint(draw, len(source.classes), (count,)).numpy()
    elif kind.lower() != "asymmetric":
        raise unknown("kind of label noise", kind, ["symmetric", "asymmetric"])
    elif len(source.classes) == len(_CIFAR10_CONFUSIONS):
        labels[rows] = _CIFAR10_CONFUSIONS[labels[rows]]
    else:
        raise InputError(
            f"Asymmetric label noise is defined for CIFAR-10's ten classes, but {source.name} "
            f"has {len(source.classes)}. Use symmetric noise."
        )
    return replace(source, labels=labels)
