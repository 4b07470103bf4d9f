"""The network of the recipes cifar10-quick and cifar10-hour."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from timm.layers import get_act_layer
from torch import Tensor, nn

from ...errors import InputError
from .registry import CIFAR, register
from .small_cnn import pooled

_GRID = (2, 2)


class QuickCNN(nn.Module):
    """A stem of stride 2, 3×3 convolutions with average pooling between them, and a hidden layer.

    The tuned kernel is quickest at a stride of 1, so pooling shrinks the maps. The last stage ends
    with a residual convolution, and is averaged down to a 2×2 grid whatever the images' size.

    Args:
        widths: The channels of the stem, and of each stage.
    """

    def __init__(
        self,
        *,
        in_chans: int,
        num_classes: int,
        widths: Sequence[int] = (32, 64, 128, 192),
        hidden: int = 256,
        act_layer: Any = "silu",
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if len(widths) < 2 or min(*widths, hidden) < 1:
            raise InputError(
                "quick_cnn needs two or more widths and a hidden layer, all above 0, but has "
                f"widths = {list(widths)} and hidden = {hidden}."
            )
        act = get_act_layer(act_layer)

        def layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
            conv = nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())

        self.stem = layer(in_chans, widths[0], 4, 2)
        self.stages = nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        self.residual = layer(widths[-1], widths[-1])
        self.pool = nn.AvgPool2d(2, ceil_mode=True)
        self.hidden = nn.Linear(widths[-1] * _GRID[0] * _GRID[1], hidden)
        self.act = act()
        self.drop = nn.Dropout(drop_rate) if drop_rate else nn.Identity()
        self.head = nn.Linear(hidden, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for i, stage in enumerate(self.stages):
            x = stage(self.pool(x) if i else x)
        x = pooled(x + self.residual(x), _GRID)
        features = x.permute(0, 2, 3, 1).flatten(1)  # No copy, in the channels-last layout.
        return self.head(self.drop(self.act(self.hidden(features))))


register("quick_cnn", QuickCNN, {**CIFAR, "mean": (0.5,) * 3, "std": (0.25,) * 3})
