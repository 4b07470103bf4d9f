"""A second model, whose gradients serve to attack the one under evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...errors import InputError
from ...models.surrogate import gradient_alone, needs_gradient
from ...speed.quick import for_attacks
from .model import InspectedModel, inspect_model, true_float32, wrap_model
from .outputs import Logits

_INSPECTED_IMAGES = 8


@dataclass(frozen=True)
class OtherModel:
    """A surrogate, or the source of a transfer.

    Attributes:
        model: A module or a function.
        name: What titles call it.
        size: The height and width to which images are resized for it.
        order: Where it has each class of the evaluated model, if not in the same place.
        code: Digests of anything behind it that must not change before resuming.
    """

    model: Logits = field(repr=False)
    name: str = "another model"
    size: tuple[int, int] | None = None
    order: Sequence[int] | None = None
    code: Sequence[str] = ()

    def as_logits(self, x: Tensor, classes: int, *, role: str, quick: bool) -> Logits:
        """It as attacks run it: from images like `x` to logits in the evaluated model's order.

        Args:
            role: What messages call it.
            quick: Take its quick form.
        """
        x = self._resized(x[:_INSPECTED_IMAGES])
        try:
            other = inspect_model(wrap_model(self.model, x), x, len(x), flip=False)
        except InputError as error:
            raise InputError(f"The {role} does not fit. {error}") from error
        if other.no_gradient:
            raise InputError(f"The {role} must have a gradient, but {other.no_gradient}.")
        if other.classes != classes:
            raise InputError(f"The {role} has {other.classes} classes, and the model {classes}.")
        with true_float32(x.device):
            with torch.no_grad():
                fault = other.outputs.fault or other.outputs.fault_in(other(x))
            if fault:
                raise InputError(f"The {role} does not fit. {fault}")
            form = for_attacks(other.unflipped, x) if quick and other.is_plain else other
        order: Tensor | slice = slice(None)
        if self.order is not None:
            order = torch.tensor(self.order, device=x.device)
        return lambda z: other.outputs.as_logits(form(self._resized(z)))[:, order]

    def _resized(self, x: Tensor) -> Tensor:
        if self.size is None or tuple(x.shape[2:]) == self.size:
            return x
        return torch.nn.functional.interpolate(x, self.size, mode="bilinear", antialias=True)


def with_surrogate(model: InspectedModel, surrogate: OtherModel, x: Tensor) -> InspectedModel:
    """The model with its own outputs, and the surrogate's gradient (BPDA). Labels get none."""
    logits = surrogate.as_logits(x, model.classes, role="surrogate", quick=False)
    if model.outputs.fault:
        return replace(model, surrogate=logits)

    def with_gradient(z: Tensor) -> Tensor:
        if not needs_gradient(z):
            return model.unflipped(z)
        # A dynamic defence takes gradients of its own, so this pass is not under no_grad.
        outputs = model.unflipped(z.detach()).detach()
        return outputs + model.outputs.slope(outputs) * gradient_alone(logits(z))

    return replace(
        model,
        unflipped=with_gradient,
        surrogate=logits,
        no_gradient=None,
        structure=f"{model.structure} {surrogate.model}",
    )
