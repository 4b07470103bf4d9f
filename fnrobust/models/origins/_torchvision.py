"""torchvision's classifiers. The library is imported only when one of them is asked for."""

from typing import Any

from torch import nn

from ...errors import InputError, unknown
from ..spec import ModelSpec
from ..weights.loading import finetune_from
from ..weights.torch_cache import fetch
from ._base import ModelDefaults, Origin, crop_ratio
from ._names import TORCHVISION, torchvision_names


class Torchvision(Origin):
    """`torchvision/ARCHITECTURE[.TAG]`, where the tag chooses among the pretrained weights."""

    def defaults(self) -> ModelDefaults:
        _, weights = self._architecture_and_weights()
        transforms = weights.transforms()
        crop, resized = transforms.crop_size[0], transforms.resize_size[0]
        return ModelDefaults(
            classes=len(weights.meta["categories"]),
            channels=3,
            size=(crop, crop),
            crop_ratio=crop_ratio(crop, resized),
            interpolation=transforms.interpolation.value,
            mean=tuple(transforms.mean),
            std=tuple(transforms.std),
        )

    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        from torchvision.models import get_model

        name, weights = self._architecture_and_weights()
        arguments: dict[str, Any] = {"num_classes": spec.classes}
        if name in ("googlenet", "inception_v3"):  # As their weights need, and with one output.
            arguments.update(
                aux_logits=False, init_weights=True, transform_input=spec.channels == 3
            )
        if name.startswith("vit_"):
            if spec.variable_size:
                raise InputError(
                    "torchvision's ViTs take one size. Use timm's for a resolution ramp."
                )
            arguments["image_size"] = spec.size[0]
        if "weights" in spec.options:
            raise InputError(f"Name the weights as in {TORCHVISION}{name}.{weights.name}.")
        network = get_model(name, **{**arguments, **spec.options})
        _set_input_channels(network, spec.channels)
        if pretrained:
            fetch(weights.url, check_hash=True)
            finetune_from(network, get_model(name, weights=weights).state_dict())
        return network

    def _architecture_and_weights(self) -> tuple[str, Any]:
        from torchvision.models import get_model_weights

        name, _, tag = self.name.lower().removeprefix(TORCHVISION).partition(".")
        if TORCHVISION + name not in torchvision_names():
            raise unknown("model", self.name, torchvision_names())
        choices = get_model_weights(name).__members__
        tag = tag.upper() or "DEFAULT"
        if tag not in choices:
            raise unknown(f"weights of {name},", tag, choices)
        return name, choices[tag]


def _set_input_channels(network: nn.Module, channels: int) -> None:
    """torchvision builds for RGB alone. The response to a grey image stays as it was."""
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if first.in_channels != channels:
        grey = first.weight.detach().sum(1, keepdim=True) / channels
        first.weight = nn.Parameter(grey.repeat(1, channels, 1, 1))
        first.in_channels = channels
