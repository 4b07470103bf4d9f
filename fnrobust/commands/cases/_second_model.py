"""Opening a second model: a surrogate, or the one on which a transferred attack runs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import data
from ...data.labels import numerals
from ...errors import InputError
from ...evaluation import OtherModel
from ...opening import OpenedModel, Subject, find_model, open_model
from ._inputs import Inputs


class SecondModel(NamedTuple):
    """That model as it was opened, and as the engine takes it."""

    opened: OpenedModel
    other: OtherModel


def open_second_model(
    subject: Subject, inputs: Inputs, device: torch.device, trust_code: bool
) -> SecondModel:
    """Open it for the inputs and the classes of the evaluated model."""
    source, shape = find_model(subject, trust_code=trust_code), inputs.x.shape
    are_images = len(shape) == 4 and shape[1] in (1, 3)
    images = data.Preprocess()
    if are_images:
        images = data.Preprocess(size=(shape[2], shape[3]), channels=shape[1])
    model = open_model(source, images, inputs.classes or (), resize=False, device=device)
    code = [str(model.classes)]
    if model.code_digest is not None:
        code.append(model.code_digest)
    other = OtherModel(
        model=model.module,
        name=source.subject or model.name,
        size=model.preprocess.size if are_images and model.preprocess else None,
        order=_class_order(model.classes, inputs.classes),
        code=code,
    )
    return SecondModel(model, other)


def _class_order(source: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """Where the source has each class, if both models have names for as many classes."""
    if source is None or wanted is None or len(source) != len(wanted):
        return None
    unnamed = numerals(len(wanted))
    if tuple(source) in (tuple(wanted), unnamed) or tuple(wanted) == unnamed:
        return None
    places = {name: place for place, name in enumerate(source)}
    for name in wanted:
        if name not in places:
            raise InputError(f"The other model does not know the class {name!r}.")
    return [places[name] for name in wanted]
