"""The model and the examples under evaluation, checked and held in their reference form."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._compile import tf32_products
from .._errors import InputError

Logits = Callable[[Tensor], Tensor]

_SLICE = 2**24  # Values to read at once, so that no step copies all of a large data set.


class Examples:
    """Images and labels. The images stay where and as they are, and are read a batch at a time."""

    def __init__(self, x: Any, y: Any) -> None:
        self.x, y = torch.as_tensor(x).detach(), torch.as_tensor(y).detach().cpu()
        if self.x.ndim < 2 or self.x.numel() == 0:
            raise InputError(f"x must be a batch of images, but its shape is {(*self.x.shape,)}.")
        if not (self.x.is_floating_point() or self.x.dtype == torch.uint8):
            raise InputError(f"x must be uint8, or floats in [0, 1], but is {self.x.dtype}.")
        if y.is_floating_point() or y.shape != self.x.shape[:1]:
            raise InputError(
                f"y must hold a class number for each of the {len(self.x)} images, but is "
                f"{y.dtype} of shape {(*y.shape,)}."
            )
        self.y, self.n, self.pixels = y.to(torch.int64, copy=True), len(y), self.x[0].numel()
        parts = self.x.split(max(_SLICE // self.pixels, 1))
        extremes = _unit(torch.stack([torch.stack(part.aminmax()) for part in parts]))
        self.low, self.high = float(extremes.min()), float(extremes.max())
        if not 0 <= self.low <= self.high <= 1:
            raise InputError(
                f"Images must lie in [0, 1], but these range from {self.low:.6g} to "
                f"{self.high:.6g}. Normalise inside the model, so that the radius is in pixels."
            )
        self.hash = _digest(f"{self.x.dtype}{(*self.x.shape,)}", [*parts, self.y])

    def images(self, index: Tensor, device: torch.device) -> Tensor:
        return _unit(self.x[index.to(self.x.device)].to(device)).contiguous()


def _unit(x: Tensor) -> Tensor:
    # CUDA divides by a Python number through its reciprocal, which rounds differently.
    return x / torch.full((), 255.0, device=x.device) if x.dtype == torch.uint8 else x.float()


def reference(model: Logits, device: torch.device) -> Logits:
    """A float32 copy of a module in inference mode, or a plain function as it is."""
    if not callable(model):
        raise InputError(f"The model must be a module or a function, but is {type(model)}.")
    if not isinstance(model, nn.Module):
        return model
    module = copy.deepcopy(model).to(device).float()
    with suppress(NotImplementedError):  # An exported program has only the mode it was traced in.
        module.eval()
    return module


def device_of(model: Logits, x: Tensor) -> torch.device:
    return next(model.parameters(), x).device if isinstance(model, nn.Module) else x.device


def weights_hash(model: Logits) -> str | None:
    if not isinstance(model, nn.Module):
        return None
    state = {k: v for k, v in sorted(model.state_dict().items()) if isinstance(v, Tensor)}
    return _digest(",".join(state), state.values())


def with_flip(model: Logits) -> Logits:
    return lambda x: (model(x) + model(x.flip(-1))) / 2


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the TF32 and bfloat16 arithmetic that can stand in for float32."""
    backends: Any = torch.backends
    if device.type == "cuda":
        switches = [backends.cudnn.conv, backends.cudnn.rnn]
    else:
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False), tf32_products(False):
            yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


def _digest(header: str, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
