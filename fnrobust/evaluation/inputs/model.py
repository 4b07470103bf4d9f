"""The model under evaluation, and what a few passes show of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import tree
from ...attacks.direct import attackable
from ...errors import InputError, RunError
from ...rows import finite_part
from ...speed.check import error_summary
from ...speed.memory import is_out_of_memory
from ...speed.switches import ieee_float32
from ...torch_internals.intercept import Intercept
from .examples import digest
from .outputs import Logits, Outputs, inspect_outputs

_REPEATS = 5  # Passes over the same images, to see whether the model is randomised.
_ROUNDING = 1e-4  # How far the directions of their logits may differ if it is not.
_LEADING = 10  # The classes that attacks aim at, whose probabilities must not be 0.


@dataclass(frozen=True, kw_only=True)
class InspectedModel:
    """A checked model. Calling it on N images gives its N×K outputs, and is differentiable.

    Attributes:
        unflipped: The model in inference mode, without the averaging of `flip`.
        flip: Whether its outputs are averaged over each image and its mirror.
        classes: K.
        outputs: Whether they are logits, probabilities or labels.
        randomised: It gives different outputs for the same image.
        dynamic: Its forward pass takes gradients.
        no_gradient: Why its input has no gradient, or None if it has one.
        weights_hash: SHA-256 of a module's state, or None for a function.
        structure: Describes the model, so that others like it can share its compiled code.
        surrogate: The logits of any model that stands in for its gradient.
    """

    unflipped: Logits
    flip: bool
    classes: int
    outputs: Outputs
    randomised: bool
    dynamic: bool
    no_gradient: str | None
    weights_hash: str | None
    structure: str
    surrogate: Logits | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return mirror_averaged(self.unflipped)(x) if self.flip else self.unflipped(x)

    @property
    def is_plain(self) -> bool:
        """Whether it is a fixed function, which a search may replace by a quicker form."""
        return not (self.randomised or self.dynamic)


class WrappedModel(NamedTuple):
    """The module or function that was `given`, as a `function` to logits in inference mode."""

    given: Logits
    function: Logits
    classes: int
    no_gradient: str | None


def wrap_model(model: Logits, x: Tensor) -> WrappedModel:
    """Check that a model takes images like `x`. This needs little memory, unlike inspecting it."""
    with true_float32(x.device):
        checked = attackable(model, x)
        function = checked if checked.no_gradient is None else _queried(checked, x)
    return WrappedModel(model, function, checked.classes, checked.no_gradient)


def inspect_model(
    model: WrappedModel, x: Tensor, batch_size: int, *, flip: bool, raw: bool = False
) -> InspectedModel:
    """Try a model on a few images, of which it gets `batch_size` at a time.

    Args:
        raw: Take the outputs as they are, even if they look like probabilities or labels.
    """
    unflipped, batch = model.function, x[:batch_size]
    with true_float32(x.device):
        with torch.no_grad():
            first, took_gradient = _watched_pass(unflipped, batch.clone())
            passes = [first, *(unflipped(batch.clone()) for _ in range(_REPEATS - 1))]

        def in_batches(z: Tensor) -> Tensor:
            return torch.cat([unflipped(part) for part in z.split(len(batch))])

        outputs = Outputs() if raw else inspect_outputs(in_batches, x)
    randomised = _differ(torch.stack(passes))
    if outputs.squashed_by and not randomised:
        leading = first.topk(min(_LEADING, model.classes)).values
        outputs = outputs._replace(fault=outputs.fault_in(leading))
    return InspectedModel(
        unflipped=unflipped,
        flip=flip,
        classes=model.classes,
        outputs=outputs,
        randomised=randomised,
        dynamic=took_gradient,
        no_gradient=model.no_gradient,
        weights_hash=weights_hash(model.given),
        structure=str(model.given),
    )


def _queried(model: Logits, x: Tensor) -> Logits:
    """A model with no gradient may be an endpoint, whose failure is no fault of any code here."""
    model = _without_failure(model, x)

    def query(z: Tensor) -> Tensor:
        try:
            return model(z)
        except Exception as error:  # The model is anyone's code.
            if is_out_of_memory(error) or isinstance(error, InputError):
                raise
            raise RunError(
                f"The model failed ({error_summary(error)}). Repeat the command to go on from the "
                "work that was finished."
            ) from error

    return query


def _without_failure(model: Logits, x: Tensor) -> Logits:
    """A model that fails when asked for a gradient gives zero instead, so that Square can go on."""
    try:
        tree.value_and_grad(lambda z: (model(z), None), x[:1])
    except Exception as error:  # The model is anyone's code.
        if is_out_of_memory(error):
            raise
        return torch.no_grad()(lambda z: model(z.detach()))
    return model


def _watched_pass(model: Logits, x: Tensor) -> tuple[Tensor, bool]:
    """The outputs, and whether the pass took a gradient, which only its calls of torch show."""
    took_gradient = False

    def note(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal took_gradient
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            took_gradient = True
        return func(*args, **kwargs)

    with Intercept(note):
        outputs = model(x)
    return outputs, took_gradient


def _differ(passes: Tensor) -> bool:
    """Whether the logits of several passes (passes×N×K) differ by more than rounding."""
    logits = finite_part(passes.float())
    directions = logits / (logits.norm(dim=-1, keepdim=True) + 1e-10)
    spread = (directions[:, None] - directions).norm(dim=-1).max()
    classes = logits.argmax(-1)
    return bool(spread > _ROUNDING) or bool((classes != classes[0]).any())


def mirror_averaged(model: Logits) -> Logits:
    """The mean of the model's outputs for an image and for its mirror."""
    return lambda x: (model(x) + model(x.flip(-1))) / 2


def device_of(model: Logits, otherwise: torch.device) -> torch.device:
    """Where a module's weights are."""
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return weights[0].device if weights else otherwise


def weights_hash(model: Logits) -> str | None:
    """SHA-256 of a module's state in float32, or None for a function."""
    if not isinstance(model, nn.Module):
        return None
    state = model.state_dict()
    names = sorted(name for name in state if isinstance(state[name], Tensor))
    tensors = (state[name] for name in names)
    return digest(",".join(names), (t.float() if t.is_floating_point() else t for t in tensors))


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the TF32 and bfloat16 arithmetic that can stand in for float32."""
    with torch.autocast(device.type, enabled=False), ieee_float32():
        yield
