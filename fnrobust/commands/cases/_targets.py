"""From `--target` to a goal, and to the images that can be attacked toward it."""

import operator
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import random
from ...data.labels import nfc_text, spelt_as
from ...errors import InputError, unknown
from ...evaluation.inputs.threats import for_examples
from ...goals import MISCLASSIFICATION, Targeted, random_targets
from ...report.images import float_copy
from ._inputs import Inputs
from ._threats import Threat

_LEFT_OUT = 16  # The images of the target's class that are kept, for searches to start from.


def aimed(
    target: str | int, names: Sequence[str], inputs: Inputs, threats: list[Threat], seed: int
) -> tuple[Targeted, Inputs, list[Threat]]:
    """The goal, with the inputs and threat models of the images that are not of its class."""
    y = MISCLASSIFICATION.labels(inputs.y, len(inputs.y)).cpu()
    if isinstance(target, str) and target.strip().lower() == "random":
        key = random.fold(random.key(seed, "cpu"), zlib.crc32(b"targets"))
        drawn = random_targets(key, y, len(names)).tolist()
        return Targeted(drawn, "drawn at random"), replace(inputs, targets=drawn), threats

    number = _class_number(target, names)
    rows, others = (y != number).nonzero().flatten(), (y == number).nonzero().flatten()
    if not len(rows):
        raise InputError(f"Every image is of the class {names[number]!r}, so none can be made it.")
    identities = inputs.identities
    kept = replace(
        inputs,
        x=inputs.x[rows] if isinstance(inputs.x, Tensor) else _SomeImages(inputs.x, rows),
        y=y[rows],
        identities=None if identities is None else [identities[row] for row in rows.tolist()],
        targets=[number] * len(rows),
        rows=rows.tolist(),
        left_out=float_copy(inputs.x[others[:_LEFT_OUT]]) if len(others) else None,
    )
    threats = [
        threat._replace(model=for_examples(threat.model, rows, inputs.x.shape))
        for threat in threats
    ]
    return Targeted(number, names[number]), kept, threats


def _class_number(target: str | int, names: Sequence[str]) -> int:
    """Text is a name if it can be, spelt as a folder's may be, and otherwise a number."""
    if isinstance(target, str):
        text = nfc_text(target).strip()
        for spellings in (names, spelt_as(names, [text])):
            if text in spellings:
                return spellings.index(text)
        if not text.removeprefix("-").isdecimal():
            raise unknown("target class", text, names)
        target = int(text)
    try:
        number = operator.index(target)
    except TypeError:
        raise InputError(
            f'target must be a name, a class number or "random", but is {target!r}. For a class '
            "for each image, give goal=goals.Targeted(classes)."
        ) from None
    if number not in range(len(names)):
        raise InputError(
            f"Unknown target class {number}. The model's classes are numbered from 0 to "
            f"{len(names) - 1}."
        )
    return number


class _SomeImages:
    """Some rows of images that are read on demand."""

    def __init__(self, images: Any, rows: Tensor) -> None:
        self._images = images
        self._rows = rows
        self.shape = torch.Size((len(rows), *images.shape[1:]))

    def __getitem__(self, rows: Any) -> Tensor:
        return self._images[self._rows[rows]]
