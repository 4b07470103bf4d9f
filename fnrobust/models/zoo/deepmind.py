"""DeepMind's networks for CIFAR (Gowal et al. 2020), with the names of their released tensors.

They were ported from JAX, where a 3×3 convolution of stride 2 pads only the right and the bottom.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from timm.layers import get_act_layer
from torch import Tensor, nn
from torch.nn import functional as F

from ..normalize import DEEPMIND
from .cifar import stage_blocks, wide_groups
from .registry import CIFAR, register

_CONFIG = {**CIFAR, "mean": DEEPMIND[10][0], "std": DEEPMIND[10][1]}


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1 if stride == 1 else 0, bias=False)


def _padded(x: Tensor, stride: int) -> Tensor:
    return x if stride == 1 else F.pad(x, (0, 1, 0, 1))


class WideBlock(nn.Module):
    """branch(a) + x, with a = act(bn(x)), and a 1×1 convolution of a where the shape changes."""

    def __init__(self, inputs: int, width: int, stride: int, act: Any) -> None:
        super().__init__()
        self.batchnorm_0, self.conv_0 = nn.BatchNorm2d(inputs), _conv(inputs, width, stride)
        self.batchnorm_1, self.conv_1 = nn.BatchNorm2d(width), _conv(width, width)
        self.shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False) if inputs != width else None
        self.act, self.stride = act(), stride

    def forward(self, x: Tensor) -> Tensor:
        a = self.act(self.batchnorm_0(x))
        branch = self.conv_1(self.act(self.batchnorm_1(self.conv_0(_padded(a, self.stride)))))
        return branch + (x if self.shortcut is None else self.shortcut(a))


class PreActBlock(nn.Module):
    """branch(act(bn(x))) + x, with a 3×3 convolution of x itself where the shape changes."""

    def __init__(self, inputs: int, width: int, stride: int, act: Any) -> None:
        super().__init__()
        self.batchnorm_0, self.conv_2d_1 = nn.BatchNorm2d(inputs), _conv(inputs, width, stride)
        self.batchnorm_1, self.conv_2d_2 = nn.BatchNorm2d(width), _conv(width, width)
        self.shortcut = _conv(inputs, width, stride) if inputs != width else None
        self.act, self.stride = act(), stride

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv_2d_1(_padded(self.act(self.batchnorm_0(x)), self.stride))
        branch = self.conv_2d_2(self.act(self.batchnorm_1(branch)))
        return branch + (x if self.shortcut is None else self.shortcut(_padded(x, self.stride)))


class _Network(nn.Module):
    """Some stages in order, then batch norm, the activation, the mean and a linear layer."""

    def __init__(self, stages: dict[str, nn.Module], width: int, classes: int, act: Any) -> None:
        super().__init__()
        self.stages = tuple(stages)
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.batchnorm, self.act = nn.BatchNorm2d(width), act()
        self.logits = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        for name in self.stages:
            x = getattr(self, name)(x)
        return self.logits(self.act(self.batchnorm(x)).mean((2, 3)))


def _wide_resnet(
    *, depth: int, width: int, in_chans: int, num_classes: int, act_layer: Any = "silu"
) -> nn.Module:
    act, groups = get_act_layer(act_layer), nn.Sequential()
    for group in wide_groups(depth, width):
        blocks = nn.Sequential(*(WideBlock(*shape, act) for shape in group))
        groups.append(nn.Sequential(OrderedDict(block=blocks)))
    stages = {"init_conv": _conv(in_chans, 16), "layer": groups}
    return _Network(stages, 64 * width, num_classes, act)


def _preact_resnet(
    *, layers: Sequence[int], in_chans: int, num_classes: int, act_layer: Any = "silu"
) -> nn.Module:
    act, inputs = get_act_layer(act_layer), 64
    stages: dict[str, nn.Module] = {"conv_2d": _conv(in_chans, inputs)}
    for i, count in enumerate(layers):
        width = 64 * 2**i
        shapes = stage_blocks(inputs, width, count, 2 if i else 1)
        stages[f"layer_{i}"] = nn.Sequential(*(PreActBlock(c, width, s, act) for c, s in shapes))
        inputs = width
    return _Network(stages, inputs, num_classes, act)


def register_wide(depth: int, width: int) -> None:
    register(f"dm_wrn_{depth}_{width}", _wide_resnet, _CONFIG, depth=depth, width=width)


for _shape in ((28, 10), (34, 20), (70, 16), (106, 16)):
    register_wide(*_shape)
register("dm_preact_resnet18", _preact_resnet, _CONFIG, layers=(2, 2, 2, 2))
register("dm_preact_resnet34", _preact_resnet, _CONFIG, layers=(3, 4, 6, 3))
