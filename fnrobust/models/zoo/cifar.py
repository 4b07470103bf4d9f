"""The networks for 32×32 images. Each takes `act_layer`, a name such as "silu"."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from timm.layers import get_act_layer
from timm.models import VisionTransformer
from torch import Tensor, nn

from ...errors import InputError
from .registry import CIFAR, register


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def stage_blocks(inputs: int, width: int, count: int, stride: int) -> list[tuple[int, int]]:
    """The input channels and stride of each block in a stage whose output has `width`."""
    return [(inputs, stride)] + [(width, 1)] * (count - 1)


def wide_groups(depth: int, width: int) -> list[list[tuple[int, int, int]]]:
    """The input channels, output channels and stride of each block in a Wide ResNet's groups."""
    if depth < 10 or (depth - 4) % 6:
        raise InputError(f"A Wide ResNet's depth must be 10, 16, 22, …, but is {depth}.")
    widths = [16, *(16 * width * 2**i for i in range(3))]
    return [
        [(c, outputs, s) for c, s in stage_blocks(inputs, outputs, (depth - 4) // 6, 2 if i else 1)]
        for i, (inputs, outputs) in enumerate(pairwise(widths))
    ]


class ResidualBlock(nn.Module):
    """act(branch(x) + shortcut(x)), with two convolutions in the branch or a bottleneck's three."""

    def __init__(self, inputs: int, width: int, stride: int, act: Any, bottleneck: bool) -> None:
        super().__init__()
        outputs = 4 * width if bottleneck else width
        self.conv1 = _conv(inputs, width, 1) if bottleneck else _conv(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride if bottleneck else 1)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _conv(width, outputs, 1) if bottleneck else None
        self.bn3 = nn.BatchNorm2d(outputs) if bottleneck else nn.Identity()
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut.extend([_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])
        self.act = act()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        if self.conv3 is not None:
            branch = self.bn3(self.conv3(self.act(branch)))
        return self.act(branch + self.shortcut(x))


class PreActBlock(nn.Module):
    """branch(a) + x, with a = act(bn1(x)), and a 1×1 convolution where the shape changes.

    Args:
        wide: Name that convolution as Wide ResNets do.
        preact_shortcut: It takes a, and not x. In a Wide ResNet it always does.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        stride: int,
        act: Any,
        *,
        wide: bool,
        preact_shortcut: bool,
        drop: float,
    ) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width)
        self.act = act()
        self.drop = nn.Dropout(drop) if drop else nn.Identity()
        self.preact_shortcut = preact_shortcut
        # The two families name the same convolution differently in their released weights.
        conv = _conv(inputs, width, 1, stride) if stride != 1 or inputs != width else None
        self.convShortcut = conv if wide else None
        self.shortcut = None if wide or conv is None else nn.Sequential(conv)

    def forward(self, x: Tensor) -> Tensor:
        a = self.act(self.bn1(x))
        if self.convShortcut is not None:
            x = self.convShortcut(a)
        elif self.shortcut is not None:
            x = self.shortcut(a if self.preact_shortcut else x)
        return self.conv2(self.drop(self.act(self.bn2(self.conv1(a))))) + x


class CifarResNet(nn.Module):
    """ResNet with a 3×3 first convolution and no pooling (He et al. 2016).

    Args:
        kaiming_init: Start the blocks' convolutions Kaiming-normal by fan-out, as TrojanZoo does.
            It takes torchvision's ResNet, and gives that a first convolution with torch's default.
    """

    def __init__(
        self,
        *,
        layers: Sequence[int],
        bottleneck: bool,
        in_chans: int,
        num_classes: int,
        act_layer: Any = "relu",
        drop_rate: float = 0.0,
        kaiming_init: bool = False,
    ) -> None:
        super().__init__()
        act = get_act_layer(act_layer)
        self.conv1, self.bn1, self.act = _conv(in_chans, 64), nn.BatchNorm2d(64), act()
        stages, inputs = [], 64
        for i, count in enumerate(layers):
            outputs = 64 * 2**i * (4 if bottleneck else 1)
            shapes = stage_blocks(inputs, outputs, count, 2 if i else 1)
            stages.append([ResidualBlock(c, 64 * 2**i, s, act, bottleneck) for c, s in shapes])
            inputs = outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = (nn.Sequential(*s) for s in stages)
        self.drop = nn.Dropout(drop_rate)
        self.linear = nn.Linear(inputs, num_classes)
        for layer in self.modules():
            if kaiming_init and isinstance(layer, nn.Conv2d) and layer is not self.conv1:
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn1(self.conv1(x)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.linear(self.drop(x.mean((2, 3))))


class PreActResNet(nn.Module):
    """Pre-activation ResNet (He et al. 2016).

    Args:
        final_bn: End with batch norm and the activation, as Rice et al. (2020) do.
        preact_shortcut: The 1×1 convolution takes the activated input, as theirs does too.
    """

    def __init__(
        self,
        *,
        layers: Sequence[int],
        in_chans: int,
        num_classes: int,
        final_bn: bool = False,
        preact_shortcut: bool = False,
        act_layer: Any = "relu",
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        act = get_act_layer(act_layer)
        block = partial(PreActBlock, act=act, wide=False, preact_shortcut=preact_shortcut, drop=0.0)
        self.conv1 = _conv(in_chans, 64)
        stages, inputs = [], 64
        for i, count in enumerate(layers):
            width = 64 * 2**i
            stages.append(
                [block(c, width, s) for c, s in stage_blocks(inputs, width, count, 2 if i else 1)]
            )
            inputs = width
        self.layer1, self.layer2, self.layer3, self.layer4 = (nn.Sequential(*s) for s in stages)
        self.bn = nn.BatchNorm2d(inputs) if final_bn else nn.Identity()
        self.act = act() if final_bn else nn.Identity()
        self.drop = nn.Dropout(drop_rate)
        self.linear = nn.Linear(inputs, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        return self.linear(self.drop(self.act(self.bn(x)).mean((2, 3))))


class WideResNet(nn.Module):
    """WRN-depth-width (Zagoruyko and Komodakis 2016). `drop_rate` acts inside each block.

    Args:
        li_init: Scale convolutions by fan-in and zero the classifier, as Li et al. (2024) do.
    """

    def __init__(
        self,
        *,
        depth: int,
        width: int,
        in_chans: int,
        num_classes: int,
        act_layer: Any = "relu",
        drop_rate: float = 0.0,
        li_init: bool = False,
    ) -> None:
        super().__init__()
        act = get_act_layer(act_layer)
        block = partial(PreActBlock, act=act, wide=True, preact_shortcut=True, drop=drop_rate)
        self.conv1 = _conv(in_chans, 16)
        self.block1, self.block2, self.block3 = (
            nn.Sequential(OrderedDict(layer=nn.Sequential(*(block(*shape) for shape in group))))
            for group in wide_groups(depth, width)
        )
        self.bn1, self.act = nn.BatchNorm2d(64 * width), act()
        self.fc = nn.Linear(64 * width, num_classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_in" if li_init else "fan_out")
        nn.init.zeros_(self.fc.bias)
        if li_init:
            nn.init.zeros_(self.fc.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(self.act(self.bn1(x)).mean((2, 3)))


class CifarVGG(nn.Module):
    """VGG (Simonyan and Zisserman 2015) with a classifier of width 512. It needs 32 pixels."""

    def __init__(
        self,
        *,
        convs: Sequence[int],
        batch_norm: bool,
        in_chans: int,
        num_classes: int,
        act_layer: Any = "relu",
        drop_rate: float = 0.5,
    ) -> None:
        super().__init__()
        act = get_act_layer(act_layer)
        self.features = nn.Sequential()
        for count, width in zip(convs, (64, 128, 256, 512, 512), strict=True):
            for _ in range(count):
                conv = nn.Conv2d(in_chans, width, 3, padding=1)
                nn.init.kaiming_normal_(conv.weight, mode="fan_out")
                nn.init.zeros_(conv.bias)  # type: ignore[arg-type]
                norm = [nn.BatchNorm2d(width)] if batch_norm else []
                self.features.extend([conv, *norm, act()])
                in_chans = width
            self.features.append(nn.MaxPool2d(2))
        self.classifier = nn.Sequential()
        for _ in range(2):
            self.classifier.extend([nn.Dropout(drop_rate), nn.Linear(512, 512), act()])
        self.classifier.append(nn.Linear(512, num_classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).mean((2, 3)))


def _small_vit(*, drop_rate: float = 0.1, **options: Any) -> nn.Module:
    """The ViT of Li et al. (2024) on timm's blocks: the same function, under timm's key names."""
    shape = {"patch_size": 4, "embed_dim": 512, "depth": 6, "num_heads": 8, "mlp_ratio": 1.0}
    network = VisionTransformer(
        qkv_bias=False,
        norm_layer=partial(nn.LayerNorm, eps=1e-5),
        **{**shape, "pos_drop_rate": drop_rate, "proj_drop_rate": drop_rate, **options},
    )
    for layer in network.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            layer.reset_parameters()
    for name in ("cls_token", "pos_embed"):
        nn.init.normal_(getattr(network, name))
    return network


def register_wide(depth: int, width: int) -> None:
    register(f"wrn_{depth}_{width}", WideResNet, CIFAR, depth=depth, width=width)


for _depth, _layers in (
    (18, (2, 2, 2, 2)),
    (34, (3, 4, 6, 3)),
    (50, (3, 4, 6, 3)),
    (101, (3, 4, 23, 3)),
    (152, (3, 8, 36, 3)),
):
    register(f"resnet{_depth}_cifar", CifarResNet, CIFAR, layers=_layers, bottleneck=_depth >= 50)
register("preact_resnet18", PreActResNet, CIFAR, layers=(2, 2, 2, 2))
register("preact_resnet34", PreActResNet, CIFAR, layers=(3, 4, 6, 3))
for _depth, _width in (
    *((16, 4), (16, 8), (22, 8), (28, 4), (28, 10)),
    *((34, 10), (34, 20), (70, 16), (106, 16)),
):
    register_wide(_depth, _width)
for _depth, _convs in ((16, (2, 2, 3, 3, 3)), (19, (2, 2, 4, 4, 4))):
    register(f"vgg{_depth}_cifar", CifarVGG, CIFAR, convs=_convs, batch_norm=False)
    register(f"vgg{_depth}_bn_cifar", CifarVGG, CIFAR, convs=_convs, batch_norm=True)
register("vit_small_cifar", _small_vit, {**CIFAR, "fixed_input_size": True})
