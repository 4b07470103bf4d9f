"""How much memory a model's pass needs, and how much there is."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

_USABLE_SHARE = 0.6


def saved_bytes(model: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The activations that a pass keeps for the gradient, for each image of `x`."""
    sizes = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes * tensor.requires_grad)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        model(x.detach().requires_grad_())
    return max(sum(sizes), x.nbytes) / len(x)


def room_on(device: torch.device, processes: int) -> float:
    """The bytes to plan with. On a CPU they do not depend on the load, so that runs repeat."""
    if device.type != "cuda":
        return _USABLE_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / processes
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + cached)
