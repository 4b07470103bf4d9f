"""The model on which a transferred attack runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import data
from ..data.labels import numerals
from ..errors import InputError
from ..evaluation.engine.identity import content_digest
from ..evaluation.measurements.transfer import source_form
from ..plugins import is_factory, pin
from ..report.page import as_floats
from ._foreign import foreign
from ._subject import Subject, choice_of, from_checkpoint, saved_checkpoint


class Source(NamedTuple):
    """A model that takes the evaluated model's images, and gives logits in that model's order.

    Attributes:
        facts: The report's `transfer_from`.
        code: What tells it from any other source, for resuming.
    """

    logits: Callable[[Tensor], Tensor]
    name: str
    facts: dict[str, Any]
    code: tuple[str, ...]


def source_of(
    subject: Subject,
    x: Any,
    classes: Sequence[str] | int,
    device: torch.device,
    *,
    trust_code: bool,
) -> Source:
    """Open the source for the images `x`, and for a model with these outputs."""
    choice, few = choice_of(subject, trust_code=trust_code), as_floats(x[:8]).to(device)
    images = few.ndim == 4 and few.shape[1] in (1, 3)
    given = data.Preprocess(size=few.shape[2:], channels=few.shape[1]) if images else None  # type: ignore[arg-type]
    saved = saved_checkpoint(choice)
    names = () if isinstance(classes, int) else classes
    opened = (
        from_checkpoint(choice, saved)
        if saved
        else foreign(choice, given or data.Preprocess(), names, resize=False, device=device)
    )
    size = opened.preprocess.size if opened.preprocess and given else None

    def resized(z: Tensor) -> Tensor:
        if size is None or tuple(z.shape[2:]) == size:
            return z
        return torch.nn.functional.interpolate(z, size, mode="bilinear", antialias=True)

    form, count = source_form(opened.module, resized(few))
    order = _order(opened.classes or numerals(count), classes, device)
    code = [content_digest(opened.module), str(opened.classes)]
    if is_factory(opened.name) and not opened.info:
        code.append(pin(opened.name)[1])
    return Source(
        lambda z: form(resized(z))[:, order],
        choice.target or opened.name,
        {"name": opened.name, "weights": opened.weights, "normalization": opened.normalization},
        tuple(code),
    )


def _order(own: Sequence[str], wanted: Sequence[str] | int, device: torch.device) -> Tensor | slice:
    """Where the source has each class. Classes are matched by name, if both models have names."""
    names = numerals(wanted) if isinstance(wanted, int) else tuple(wanted)
    if len(own) != len(names):
        raise InputError(
            f"The source of the transfer has {len(own)} classes, and the model {len(names)}."
        )
    if tuple(own) == names or numerals(len(names)) in (tuple(own), names):
        return slice(None)
    places = {name: place for place, name in enumerate(own)}
    if missing := [name for name in names if name not in places]:
        raise InputError(f"The source of the transfer does not know the class {missing[0]!r}.")
    return torch.tensor([places[name] for name in names], device=device)
