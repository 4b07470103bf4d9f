"""Finding out whether a model gives labels alone, before its classes are matched to the data's."""

from dataclasses import replace
from typing import Any

import torch

from ... import models, random
from ...evaluation.inputs.outputs import class_numbers, inspect_outputs
from ...models.queried import as_one_hot
from ...opening import OpenedModel
from ...report.images import float_copy


def with_labels_read(
    model: OpenedModel, images: Any, classes: int, device: torch.device
) -> OpenedModel:
    """The model, marked if it gives labels alone. Class numbers become one-hot rows.

    One probability for each image is refused here, as it would be taken for two classes.

    Args:
        classes: How many the data has. The model has at least those, unless its own are named.
    """
    if not model.origin.is_users_own:
        return model
    x = float_copy(images[:8]).to(device)
    checked = models.check_model(model.metered, x[:2], copy=False)
    if checked.no_gradient is None and checked.classes > 2:
        return model
    with random.forked(random.key(0), x.device), torch.no_grad():
        numbers = class_numbers(checked, x)
        if numbers is None:
            return replace(model, labels_alone=inspect_outputs(checked, x).labels)
    count = len(model.classes) if model.classes else max(classes, int(numbers.max()) + 1, 2)
    return replace(model, module=as_one_hot(model.module, count), labels_alone=True)
