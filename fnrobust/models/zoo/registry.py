"""Registering a table of architectures with timm."""

from collections.abc import Callable
from typing import Any

from timm.models import build_model_with_cfg, register_model
from torch import nn

from ...errors import InputError

default_cfgs: dict[str, dict[str, Any]] = {}
"""timm looks for this name in the module of each entry point."""

UNNORMALIZED = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
CIFAR = {**UNNORMALIZED, "num_classes": 10, "input_size": (3, 32, 32), "crop_pct": 1.0}


def register(
    name: str, build: Callable[..., nn.Module], config: dict[str, Any], /, **preset: Any
) -> None:
    """Make `timm.create_model(name, **options)` call `build(**preset, **options)`.

    Args:
        config: The fields of timm's `PretrainedCfg` that differ from ImageNet's usual ones.
    """

    def entry_point(pretrained: bool = False, **options: Any) -> nn.Module:
        if pretrained:
            raise InputError(f"{name} has no pretrained weights to download.")
        return build_model_with_cfg(build, name, False, **{**preset, **options})

    entry_point.__name__ = name
    default_cfgs[name] = {"interpolation": "bicubic", **config}
    register_model(entry_point)
