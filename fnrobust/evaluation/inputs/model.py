"""The model and the examples under evaluation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ... import tree
from ...attacks.direct import attackable
from ...speed.compile import ieee_float32
from .examples import digest

Logits = Callable[[Tensor], Tensor]


def entered(model: Logits, x: Tensor) -> tuple[Logits, str | None]:
    """The model as a function to logits, and why its input has no gradient if it has none.

    One that fails when it is asked for a gradient gives zero instead, so that the gradient attacks
    of a suite can hand over to Square.
    """
    admitted = attackable(model, x)
    if admitted.no_gradient is None:
        return admitted, None
    try:
        tree.value_and_grad(lambda z: (admitted(z), None), x[:1])
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The model is anyone's code.
        return torch.no_grad()(lambda z: admitted(z.detach())), admitted.no_gradient
    return admitted, admitted.no_gradient


def device_of(model: Logits, otherwise: torch.device) -> torch.device:
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return weights[0].device if weights else otherwise


def weights_hash(model: Logits) -> str | None:
    """SHA-256 of a module's state in float32."""
    if not isinstance(model, nn.Module):
        return None
    state = {k: v for k, v in sorted(model.state_dict().items()) if isinstance(v, Tensor)}
    return digest(
        ",".join(state), (v.float() if v.is_floating_point() else v for v in state.values())
    )


def with_flip(model: Logits) -> Logits:
    return lambda x: (model(x) + model(x.flip(-1))) / 2


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the TF32 and bfloat16 arithmetic that can stand in for float32."""
    with torch.autocast(device.type, enabled=False), ieee_float32():
        yield
