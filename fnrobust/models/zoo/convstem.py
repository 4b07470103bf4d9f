"""ConvNeXt, isotropic ConvNeXt and ViT with a convolutional stem (Singh, Croce and Hein 2023)."""

from collections.abc import Sequence
from typing import Any

from timm.layers import DropPath, LayerNorm2d, get_act_layer, trunc_normal_
from timm.models import ConvNeXt, VisionTransformer
from torch import Tensor, nn

from ...errors import InputError
from .registry import UNNORMALIZED, register

_EPS = 1e-6


class ConvStem(nn.Module):
    """Units of a 3×3 convolution, LayerNorm over channels and GELU, then perhaps a 1×1 one."""

    def __init__(
        self, channels: int, widths: Sequence[int], strides: Sequence[int], out: int | None = None
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width, stride in zip(widths, strides, strict=True):
            conv = nn.Conv2d(channels, width, 3, stride, 1)
            layers += [conv, LayerNorm2d(width, eps=_EPS), nn.GELU()]
            channels = width
        if out is not None:
            layers.append(nn.Conv2d(channels, out, 1))
        self.stem = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.stem(x)


class IsotropicBlock(nn.Module):
    def __init__(self, width: int, drop_path: float, act_layer: Any) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=_EPS)
        self.pwconv1 = nn.Linear(width, 4 * width)
        self.act = get_act_layer(act_layer)()
        self.pwconv2 = nn.Linear(4 * width, width)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.norm(self.dwconv(x).permute(0, 2, 3, 1))
        branch = self.pwconv2(self.act(self.pwconv1(branch))).permute(0, 3, 1, 2)
        return x + self.drop_path(branch)


class IsotropicConvNeXt(nn.Module):
    """ConvNeXt with one width and one resolution throughout (Liu et al. 2022)."""

    def __init__(
        self,
        *,
        depth: int,
        width: int,
        conv_stem: bool = False,
        in_chans: int = 3,
        num_classes: int = 1000,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        act_layer: Any = "gelu",
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.stem: nn.Module = nn.Conv2d(in_chans, width, 16, 16)
        rates = [drop_path_rate * i / max(depth - 1, 1) for i in range(depth)]
        self.blocks = nn.Sequential(*(IsotropicBlock(width, rate, act_layer) for rate in rates))
        self.norm = nn.LayerNorm(width, eps=_EPS)
        self.head_drop = nn.Dropout(drop_rate)
        self.head = nn.Linear(width, num_classes)
        for layer in self.modules():
            if isinstance(layer, (nn.Conv2d, nn.Linear)) and layer.bias is not None:
                trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        if conv_stem:
            self.stem = _patch_stem(in_chans, width)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"stem": r"^stem", "blocks": r"^blocks\.(\d+)"}

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.head_drop(self.norm(self.blocks(self.stem(x)).mean((2, 3)))))


def _patch_stem(channels: int, width: int) -> ConvStem:
    return ConvStem(channels, (48, 96, 192, 384), (2, 2, 2, 2), width)


# Each stem goes in after the body's initialisation, so that it keeps PyTorch's own.
def _convnext(*, stem_widths: Sequence[int], in_chans: int, **options: Any) -> nn.Module:
    if "patch_size" in options:
        raise InputError("A ConvNeXt with a ConvStem has no patch_size.")
    network = ConvNeXt(in_chans=in_chans, **options)
    network.stem = ConvStem(in_chans, stem_widths, (2, 2, 1)[: len(stem_widths)])  # type: ignore[assignment]
    return network


def _vit(*, in_chans: int, **options: Any) -> nn.Module:
    network = VisionTransformer(in_chans=in_chans, **options)
    embed = network.patch_embed
    if embed.patch_size != (16, 16) or any(side % 16 for side in embed.img_size):
        raise InputError(
            "A ViT with a ConvStem has patches of 16 pixels, and needs a size that 16 divides."
        )
    embed.proj = _patch_stem(in_chans, network.embed_dim)
    return network


for _size, _depth, _width, _stem in (
    ("tiny", 9, 96, (48, 96)),
    ("small", 27, 96, (48, 96)),
    ("base", 27, 128, (64, 96, 128)),
    ("large", 27, 192, (96, 144, 192)),
):
    register(
        f"convnext_{_size}_convstem",
        _convnext,
        UNNORMALIZED,
        depths=(3, 3, _depth, 3),
        dims=tuple(_width * 2**stage for stage in range(4)),
        stem_widths=_stem,
    )

_FIXED = {"fixed_input_size": True}
register("vit_small_convstem", _vit, _FIXED, embed_dim=384, num_heads=6)
register("deit_small_convstem", _vit, _FIXED, embed_dim=384, num_heads=6)
register(
    "vit_medium_convstem",
    _vit,
    _FIXED | UNNORMALIZED,
    embed_dim=512,
    num_heads=8,
    no_embed_class=True,
    init_values=1e-6,
)
register("vit_base_convstem", _vit, _FIXED | UNNORMALIZED, embed_dim=768, num_heads=12)

for _size, _depth, _width in (
    ("small", 18, 384),
    ("wide", 18, 432),
    ("base", 18, 768),
    ("large", 36, 1024),
):
    for _suffix in ("", "_convstem"):
        register(
            f"convnext_iso_{_size}{_suffix}",
            IsotropicConvNeXt,
            UNNORMALIZED,
            depth=_depth,
            width=_width,
            conv_stem=bool(_suffix),
        )
