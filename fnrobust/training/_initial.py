"""The state before the first step."""

import torch
from torch import Tensor

from .. import tree
from ..errors import InputError
from ..models import Model
from ..tree.types import Key
from ._state import Method, State
from .frozen import ModelWeights, with_frozen, without_frozen
from .loss_scale import initial_scale
from .objectives.memory import initial_objective_state
from .objectives.protocols import Sizes
from .step.context import Context


def initial_state(
    context: Context,
    model: Model,
    method: Method,
    key: Key,
    *,
    settings: dict[str, float],
    teacher: Model | None,
    sizes: Sizes | None,
    ema_on_cpu: bool,
) -> State:
    """A state on the key's device, which shares no memory with the model or the teacher."""
    if not model.params:
        raise InputError("The model has no trainable parameters.")
    device, frozen = key.device, context.frozen

    def copy_to(device: torch.device, weights: ModelWeights) -> ModelWeights:
        def copy(tensor: Tensor) -> Tensor:
            is_last = context.channels_last and tensor.ndim == 4
            layout = torch.channels_last if is_last else torch.preserve_format
            return torch.empty_like(tensor, device=device, memory_format=layout).copy_(tensor)

        return tree.map(copy, weights)

    original = model.params, model.buffers
    params, buffers = copy_to(device, original)

    ema = None
    if method.ema is not None:
        on_host = ema_on_cpu and not key.is_cpu
        first = copy_to(torch.device("cpu"), original) if on_host else (params, buffers)
        ema = with_frozen(method.ema.init(without_frozen(first, frozen)), first[1])

    teacher_weights = None
    if teacher is model:
        teacher_weights = with_frozen(copy_to(device, without_frozen(original, frozen)), buffers)
    elif teacher is not None:
        teacher_weights = copy_to(device, (teacher.params, teacher.buffers))

    perturbation, preconditioner = method.perturbation, method.preconditioner
    dtype = torch.promote_types(tree.leaves(params)[0].dtype, torch.float32)
    return State(
        params=params,
        buffers=buffers,
        optimizer=method.optimizer.init(params),
        perturbation=None if perturbation is None else perturbation.init(params),
        preconditioner=None if preconditioner is None else preconditioner.init(params),
        ema=ema,
        loss_scale=initial_scale(device) if context.dtype == torch.float16 else None,
        step=torch.zeros_like(key),
        key=key.clone(),
        settings={k: torch.tensor(v, dtype=dtype, device=device) for k, v in settings.items()},
        objective=initial_objective_state(method.objective, sizes, teacher_weights, device),
    )
