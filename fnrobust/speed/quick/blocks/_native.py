"""This folder's C++, and the tensors that it can be given."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ....torch_internals.tracing import is_plain_eager, is_vmapped_gradient
from ..kernels import library

_FOLDER = Path(__file__).parent


def kernels() -> ctypes.CDLL | None:
    """None without a compiler, and on processors for which they are not written."""
    return None if library.variant() == "portable" else library.library(_FOLDER)


def call(name: str, *arguments: Tensor | float | None) -> None:
    library.call(name, *arguments, sources=_FOLDER)


def are_plain(*tensors: Any) -> bool:
    """Whether each is None, or a dense float32 tensor on the CPU with no rules of its own."""
    return all(each is None or _is_plain(each) for each in tensors)


def needs_torch(grad: Tensor) -> bool:
    """Whether a backward pass will itself be differentiated, or is batched."""
    return torch.is_grad_enabled() or not is_plain_eager() or is_vmapped_gradient(grad)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return False
    is_dense = tensor.layout is torch.strided and not tensor.is_neg()
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0
