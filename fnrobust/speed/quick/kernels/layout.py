"""The two layouts of a batch of images: torch's usual one, and the kernels' channels-last."""

import torch
from torch import Tensor


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def permuted_to_channels_last(x: Tensor) -> Tensor:
    """`channels_last` for a tensor that may be under vmap, which takes no memory format."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def empty(like: Tensor, *shape: int) -> Tensor:
    """A new tensor in the kernels' layout."""
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def is_channels_last(x: Tensor) -> bool:
    """Whether torch takes this 4-D tensor as channels-last when it lays out a result.

    This is the rule of `c10::is_channels_last_strides_2d`, which also settles axes of length one.
    """
    sizes, strides = x.shape, x.stride()
    least = strides[1]
    if least == 0:
        return False
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True


def strictly_contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, which also gives axes of length one their usual strides."""
    return x.contiguous().view(-1).view(x.shape)
