"""How much of a model's work the tuned operations would take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ._calls import convolution

_WORTHWHILE = 2**20  # Multiplications for each image. A smaller model waits on Python instead.
_LEAST_SHARE = 0.15
_RATE = 6e10  # Multiplications in a second, on one core.
_SAVED = 0.1  # The least share of the time that compiling was seen to save.
_COMPILE_SECONDS = 200


class Survey(TorchFunctionMode):
    """Counts the multiplications of convolutions and linear layers, for each image of a pass."""

    def __init__(self, model: Callable[[Tensor], object], x: Tensor) -> None:
        super().__init__()
        self.total = self.winograd = 0.0
        self._images, self._pixels = len(x), x[0].numel()
        with torch.no_grad(), self:
            model(x)

    @property
    def wants_kernels(self) -> bool:
        return self.winograd >= max(_WORTHWHILE, _LEAST_SHARE * self.total)

    def repays_compiling(self, passes: float) -> bool:
        """Whether inductor would save a CPU more time than it takes, over this many passes.

        A pass is one image, forwards or backwards. This is a count and not a timing, so that a
        command always makes the same choice. It assumes a fast processor, and so errs towards no.
        """
        if self.wants_kernels:
            return False  # The quick form then fuses more than the compiler would.
        seconds = passes * (self.total / (_RATE * torch.get_num_threads()) + self._pixels * 1e-8)
        return seconds * _SAVED > _COMPILE_SECONDS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.linear and len(args) > 1:
            self.total += result.numel() * args[1].shape[-1] / self._images
        elif func is F.conv2d and (layer := convolution(True, *args, **(kwargs or {}))):
            count = result.numel() * layer.weight[0].numel() / self._images
            self.total += count
            self.winograd += count * layer.tuned
        return result
