"""The variants of timm's networks that Debenedetti, Sehwag and Mittal (2023) train."""

from typing import Any

from timm.layers import GroupNorm1
from timm.models import Cait, MetaFormer, ResNet, Xcit
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn

from ...errors import InputError
from .registry import CIFAR, UNNORMALIZED, register


def _xcit(*, patch_size: int = 16, **options: Any) -> nn.Module:
    """XCiT whose patches shrink by dropping the first strides, so that no weight changes."""
    if patch_size not in (2, 4, 8, 16):
        raise InputError(f"XCiT's patch_size must be 2, 4, 8 or 16, but is {patch_size}.")
    network = Xcit(patch_size=16, **options)
    convs = [layer for layer in network.patch_embed.modules() if isinstance(layer, nn.Conv2d)]
    dropped_strides = {16: 0, 8: 1, 4: 2, 2: 3}[patch_size]
    for conv in convs[:dropped_strides]:
        conv.stride = (1, 1)
    network.patch_embed.patch_size = patch_size
    return network


def _resnet_for_32(**options: Any) -> nn.Module:
    network = ResNet(**options)
    network.conv1 = nn.Conv2d(options["in_chans"], 64, 3, 1, 1, bias=False)  # type: ignore[assignment]
    network.maxpool = nn.Identity()  # type: ignore[assignment]
    return network


for _name, _width, _heads in (
    ("n12", 128, 4),
    ("s12", 384, 8),
    ("m12", 512, 8),
    ("l12", 768, 16),
    ("l12_h8", 768, 8),
):
    register(
        f"xcit_{_name}",
        _xcit,
        {**UNNORMALIZED, "crop_pct": 1.0},
        embed_dim=_width,
        num_heads=_heads,
        tokens_norm=_name != "n12",
    )

_HALF = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5), "crop_pct": 0.95}
for _depth, _block, _layers in (
    (18, BasicBlock, (2, 2, 2, 2)),
    (50, Bottleneck, (3, 4, 6, 3)),
    (152, Bottleneck, (3, 8, 36, 3)),
):
    register(f"resnet{_depth}_gelu", ResNet, _HALF, block=_block, layers=_layers, act_layer="gelu")
register("resnet50_32", _resnet_for_32, CIFAR, block=Bottleneck, layers=(3, 4, 6, 3))
register(
    "resnext152_32x8d_silu",
    ResNet,
    _HALF,
    block=Bottleneck,
    layers=(3, 4, 36, 3),
    cardinality=32,
    base_width=8,
    act_layer="silu",
)
register(
    "cait_s12_224",
    Cait,
    {**UNNORMALIZED, "crop_pct": 1.0, "fixed_input_size": True},
    embed_dim=384,
    depth=12,
    num_heads=8,
    init_values=1.0,
)
register(
    "poolformer_m12",
    MetaFormer,
    {**UNNORMALIZED, "crop_pct": 0.95},
    depths=(2, 2, 6, 2),
    dims=(96, 192, 384, 768),
    downsample_norm=None,
    mlp_act=nn.GELU,
    mlp_bias=True,
    norm_layers=GroupNorm1,
    layer_scale_init_values=1e-5,
    res_scale_init_values=None,
    use_mlp_head=False,
)
