"""What a program's input must look like, and bringing a batch of images into that form."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..logits import rows_of
from ..surrogate import gradient_alone


class Signature(NamedTuple):
    """The input that a program takes.

    Attributes:
        batch: The only batch size that it takes, if there is one.
        shape: That of one example, with None for an axis that is free.
        dtype: Bytes are pixels from 0 to 255. Floats are the images as they are.
    """

    batch: int | None
    shape: tuple[int | None, ...]
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, declared: Sequence[object], dtype: torch.dtype) -> "Signature":
        """From a declared shape, in which anything but a positive number is a free axis."""
        batch, *shape = (side if isinstance(side, int) and side > 0 else None for side in declared)
        return cls(batch, tuple(shape), dtype)

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] not in (1, 3) and self.shape[2] in (1, 3)

    @property
    def image_shape(self) -> tuple[int | None, ...]:
        """C×H×W, as far as it says."""
        if len(self.shape) != 3:
            return None, None, None
        return (self.shape[2], *self.shape[:2]) if self.channels_last else self.shape


class Loaded(NamedTuple):
    """A program that takes any batch of N×C×H×W images.

    Attributes:
        runtime: What runs it and what gives its gradient, in words.
        description: The text of `fnrobust.export`'s model.json, if the file holds that.
    """

    module: nn.Module
    signature: Signature
    runtime: str
    description: str | None = None


class Signed(nn.Module):
    """Calls a program with the layout, the scale and the batch size of its signature."""

    def __init__(self, program: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.program = program
        self.signature = signature

    def train(self, mode: bool = True) -> "Signed":
        """A program stays in the mode in which it was loaded."""
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        batch, shape, dtype = self.signature
        if self.signature.channels_last and x.ndim == 4:
            x = x.permute(0, 2, 3, 1).contiguous()
        if x.ndim - 1 != len(shape):  # It takes flat rows, or grey images with no channel axis.
            x = x.reshape(len(x), *(side or -1 for side in shape))
        if dtype == torch.uint8:
            x = (255 * x.detach()).round().clamp(0, 255) + 255 * gradient_alone(x)
        if batch is None:
            return rows_of(self.program(x), x)
        padding = x[:1].expand(-len(x) % batch, *x.shape[1:])
        parts = torch.cat([x, padding]).split(batch)
        return torch.cat([rows_of(self.program(part), part) for part in parts])[: len(x)]
