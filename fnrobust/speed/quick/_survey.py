"""Counting a model's multiplications, to tell whether the kernels or the compiler would pay."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ...torch_internals.intercept import Intercept
from .blocks import mode, product
from .layers import convolution

Kernels = Literal["convolutions", "blocks"]

_FEWEST_MULTIPLICATIONS = 2**20  # For each image. A smaller model waits on Python instead.
_LEAST_WINOGRAD_SHARE = 0.15
_FEWEST_IN_BLOCKS = 2**23
_LEAST_BLOCK_SHARE = 0.5
_MULTIPLICATIONS_PER_SECOND = 6e10  # On one core.
_SECONDS_PER_PIXEL = 1e-8  # For an attack's own arithmetic.
_SHARE_SAVED = 0.1  # The least share of the time that compiling was seen to save.
_COMPILE_SECONDS = 200


class Survey:
    """The multiplications for each image, counted in one pass of `model` over `x`.

    Attributes:
        total: Those of all convolutions and linear layers.
        winograd: Those of the convolutions that the Winograd kernel would run.
        in_blocks: Those of the linear layers that the kernels for blocks would run.
    """

    def __init__(self, model: Callable[[Tensor], object], x: Tensor) -> None:
        self.total = self.winograd = self.in_blocks = 0.0
        self._images, self._pixels = len(x), x[0].numel()
        with torch.no_grad(), Intercept(self._count):
            model(x)

    @property
    def kernels(self) -> Kernels | None:
        """Those that would pay."""
        if self.in_blocks >= max(_FEWEST_IN_BLOCKS, _LEAST_BLOCK_SHARE * self.total):
            return "blocks"
        if self.winograd >= max(_FEWEST_MULTIPLICATIONS, _LEAST_WINOGRAD_SHARE * self.total):
            return "convolutions"
        return None

    def repays_compiling(self, passes: float) -> bool:
        """Whether inductor would save a CPU more time than it takes, over this many passes.

        A pass is one image, forwards or backwards. This is a count and not a timing, so that a
        command always makes the same choice. It assumes a fast processor, and so errs towards no.
        """
        if self.kernels == "convolutions" or (self.kernels == "blocks" and mode.are_built()):
            return False  # The quick form then gains more than the compiler would.
        rate = _MULTIPLICATIONS_PER_SECOND * torch.get_num_threads()
        seconds = passes * (self.total / rate + self._pixels * _SECONDS_PER_PIXEL)
        return seconds * _SHARE_SAVED > _COMPILE_SECONDS

    def _count(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        output = func(*args, **kwargs)
        if func is F.linear and len(args) > 1:
            count = output.numel() * args[1].shape[-1] / self._images
            self.total += count
            if product.suits(*args, **kwargs):
                self.in_blocks += count
        elif func is F.conv2d:
            layer = convolution.from_conv2d(*args, **kwargs, kernels=True)
            if layer is not None:
                count = output.numel() * layer.weight[0].numel() / self._images
                self.total += count
                if layer.uses_winograd:
                    self.winograd += count
        return output
