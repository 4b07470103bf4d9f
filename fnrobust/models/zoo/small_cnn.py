"""The default model, which trains in seconds on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import choose

_MAX_GRID = 8
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class SmallCNN(nn.Module):
    """Two stride-2 convolutions (16 and 32 channels) with batch norm, and a hidden layer of 100.

    The features of images past 32 pixels are averaged down to an 8×8 grid, and those of any
    size other than `size` to the grid that `size` gives. With `batch_norm=False` it is the MNIST
    network of Wong et al. (2020).
    """

    def __init__(
        self,
        classes: int,
        channels: int,
        size: tuple[int, int],
        *,
        drop_rate: float = 0.0,
        act_layer: str = "relu",
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        kernel = 4 if min(size) >= 4 else 3
        height, width = (min(max(side // 4, 1), _MAX_GRID) for side in size)
        self.grid = (height, width)
        self.conv1 = nn.Conv2d(channels, 16, kernel, 2, 1, bias=not batch_norm)
        self.bn1 = nn.BatchNorm2d(16) if batch_norm else nn.Identity()
        self.conv2 = nn.Conv2d(16, 32, kernel, 2, 1, bias=not batch_norm)
        self.bn2 = nn.BatchNorm2d(32) if batch_norm else nn.Identity()
        self.hidden = nn.Linear(32 * height * width, 100)
        self.act = choose("activation", act_layer, _ACTIVATIONS)()
        self.drop = nn.Dropout(drop_rate) if drop_rate else nn.Identity()
        self.head = nn.Linear(100, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn1(self.conv1(x)))
        x = self.act(self.bn2(self.conv2(x)))
        if x.shape[-2:] != self.grid:
            x = pooled(x, self.grid)
        return self.head(self.drop(self.act(self.hidden(x.flatten(1)))))


def pooled(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """Adaptive average pooling. On CUDA, torch's has no deterministic backward pass."""
    if not x.is_cuda:
        return F.adaptive_avg_pool2d(x, grid)
    return _averaging(x, x.shape[-2], grid[0]) @ x @ _averaging(x, x.shape[-1], grid[1]).T


def _averaging(x: Tensor, length: int, cells: int) -> Tensor:
    """Row i averages the entries from ⌊i·length/cells⌋ up to ⌈(i + 1)·length/cells⌉."""
    entry, cell = torch.arange(length, device=x.device), torch.arange(cells, device=x.device)
    inside = ((entry + 1) * cells > cell[:, None] * length) & (
        entry * cells < (cell[:, None] + 1) * length
    )
    return inside.to(x.dtype) / inside.sum(1, keepdim=True)
