"""Labels with no 0 can be numbered in several ways. A model's answers show a wrong choice."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ... import data, models, random
from ...data.limit import evenly_spaced
from ...data.options import read_flag
from ...data.source import stored_numbers
from ...errors import InputError
from ...report.images import float_copy

_LEAST_CLASSES = 10
_IMAGES = 128
_BATCH = 8


def check_numbering(
    model: Callable[..., Any],
    x: Any,
    stored: data.Source,
    matched: data.Source,
    device: torch.device,
) -> None:
    """Refuse labels that would agree with the model far better if they were numbered otherwise.

    Args:
        stored: The source of the images `x`, before its classes were matched to the outputs.
        matched: The same, after that.
    """
    if not stored.least_label or len(stored.classes) < _LEAST_CLASSES:
        return
    rows = evenly_spaced(len(stored), _IMAGES)
    numbers = stored_numbers(stored)[stored.labels[rows]]
    if len(np.unique(numbers)) < _LEAST_CLASSES:
        return
    predicted = _predictions(model, x, rows, device)
    correct = np.count_nonzero(predicted == matched.labels[rows])
    outputs = len(matched.classes)
    from_one = f"counted from 1. If they are, give {read_flag('first_label', 1)}"
    as_svhn = f"read as SVHN's are, with {outputs} for class 0. If so, store them that way"
    for remedy, labels in ((from_one, numbers - 1), (as_svhn, numbers % outputs)):
        others = np.count_nonzero(predicted == labels)
        if others > 2 * correct + len(rows) / 4:
            as_now = read_flag("first_label", int(numbers[0] - matched.labels[rows[0]]))
            raise InputError(
                f"No label of {stored.name} is 0. The model gets {correct} of {len(rows)} images "
                f"right, but {others} if the labels are {remedy}. Otherwise give {as_now}."
            )


def _predictions(
    model: Callable[..., Any], x: Any, rows: np.ndarray, device: torch.device
) -> np.ndarray:
    checked = models.check_model(model, float_copy(x[:2]).to(device), copy=False)
    found = []
    with torch.no_grad(), random.forked(random.key(0), device):
        for part in torch.from_numpy(rows).split(_BATCH):
            found.append(checked(float_copy(x[part]).to(device)).argmax(1).cpu())
    return torch.cat(found).numpy()
