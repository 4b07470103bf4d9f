"""timm's architectures, among which this library registers its own."""

import re
from contextlib import nullcontext
from typing import Any

from torch import nn

from ...errors import InputError, unknown
from ..spec import ModelSpec
from ..weights.hub import Repository, fetching
from ..weights.torch_cache import fetch
from ._base import ModelDefaults, Origin
from ._names import import_timm, unknown_model

_WIDE_RESNET = re.compile(r"(?P<deepmind>dm_)?wrn_(?P<depth>[1-9]\d{1,2})_(?P<width>[1-9]\d?)")

_RESERVED_OPTIONS = {"pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}
"""These would make timm read files or the network, and options can come from a checkpoint."""


class Timm(Origin):
    """`[timm/]ARCHITECTURE[.TAG]`, where the tag chooses among the pretrained weights."""

    @property
    def looks_like_path(self) -> bool:
        """Whether the name has a folder in it, as no name of timm's does."""
        return "/" in self.name.lower().removeprefix("timm/")

    def exists(self) -> bool:
        """Whether timm knows the architecture."""
        return import_timm().is_model(self._architecture())

    def defaults(self) -> ModelDefaults:
        config = self._pretrained_config()
        channels, height, width = config.input_size
        normalizes = set(config.mean) != {0} or set(config.std) != {1}
        # Every paper on CIFAR trains these networks, each with a normalisation of its own choice.
        is_generic = not normalizes and not config.has_weights and (height, width) == (32, 32)
        return ModelDefaults(
            classes=config.num_classes,
            channels=channels,
            size=(height, width),
            crop_ratio=config.crop_pct,
            interpolation=config.interpolation,
            mean=tuple(config.mean) if normalizes else None,
            std=tuple(config.std) if normalizes else None,
            crop_mode=config.crop_mode if config.crop_mode in ("squash", "border") else "center",
            knows_normalization=not is_generic,
        )

    def hub_weights(self) -> str | None:
        place = self._pretrained_config().hf_hub_id
        return str(Repository(place).pinned("model.safetensors")) if place else None

    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        timm, name, config = import_timm(), self._timm_name(), self._pretrained_config()
        if pretrained and not config.has_weights:
            raise InputError(
                f"{name} has no pretrained weights to download. Give a file of weights."
            )
        arguments: dict[str, Any] = {"num_classes": spec.classes, "in_chans": spec.channels}
        if config.fixed_input_size:
            height, width = spec.size
            arguments["img_size"] = height if height == width else spec.size
            if spec.variable_size:
                arguments["dynamic_img_size"] = True
        refused = spec.options.keys() & (_RESERVED_OPTIONS | arguments.keys())
        if refused:
            raise InputError(f"{', '.join(sorted(refused))} cannot be set among a model's options.")
        if pretrained and not config.hf_hub_id and isinstance(config.url, str):
            fetch(config.url, check_hash=False)
        with fetching(f"the weights of {name}") if pretrained else nullcontext():
            network = timm.create_model(name, pretrained=pretrained, **arguments, **spec.options)
        calls_dropout = isinstance(network, (timm.models.ResNet, timm.models.EfficientNet))
        if calls_dropout and network.drop_rate:
            # These call F.dropout after pooling, and only a module can be given random keys.
            network.global_pool = nn.Sequential(network.global_pool, nn.Dropout(network.drop_rate))
            network.drop_rate = 0.0
        return network

    def _architecture(self) -> str:
        """As timm spells it. A Wide ResNet of any shape is registered when it is first named."""
        timm = import_timm()
        name = self.name.removeprefix("timm/").partition(".")[0]
        if not timm.is_model(name):
            name = name.lower().replace("-", "_")
        wide = _WIDE_RESNET.fullmatch(name)
        if wide and not timm.is_model(name):
            from ..zoo import cifar, deepmind

            family = deepmind if wide["deepmind"] else cifar
            family.register_wide(int(wide["depth"]), int(wide["width"]))
        return name

    def _timm_name(self) -> str:
        _, dot, tag = self.name.partition(".")
        return self._architecture() + dot + tag

    def _pretrained_config(self) -> Any:
        timm = import_timm()
        if not self.exists():
            raise unknown_model(self.name, self._architecture())
        try:
            return timm.get_pretrained_cfg(self._timm_name()) or timm.models.PretrainedCfg()
        except RuntimeError:
            tagged = timm.list_models(f"{self._architecture()}.*", include_tags=True)
            raise unknown("pretrained weights", self._timm_name(), tagged) from None
