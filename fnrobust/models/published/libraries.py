"""Models by name from timm and torchvision. Each library is imported only when it is asked for."""

import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ...errors import InputError, unknown
from ..spec import SMALL_CNN, ModelSpec
from ..weights.loading import finetune_from
from ..weights.programs import refuse_program
from .hub import fetching
from .torch_cache import fetch

TORCHVISION = "torchvision/"

_WIDE = re.compile(r"(dm_)?wrn_([1-9]\d{1,2})_([1-9]\d?)")


class ModelDefaults(NamedTuple):
    """What a named model expects, as its published weights were evaluated.

    The shorter side is resized to ⌊size/crop_ratio⌋, and the centre is cropped to `size`. A ratio
    above 1 leaves a border. `mean` and `std` are None for a model that takes [0, 1] images as
    they are.

    Attributes:
        crop_mode: How an image is fitted. Beside "center", "center-floor" rounds the crop's corner
            down, as transformers does. "squash" resizes both sides whatever the aspect, and
            "border" resizes the longer side and pads the other with the mean colour. An image
            processor has "none" if it leaves the size alone, and "other" if it does none of these.
        knows_normalization: False if trained weights for this model may need any normalisation.
    """

    classes: int
    channels: int
    size: tuple[int, int]
    crop_ratio: float
    interpolation: str
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    crop_mode: str = "center"
    knows_normalization: bool = True

    def check_resizing(self) -> None:
        """Refuse to bring images to `size`, unless that is what the model's publishers do."""
        causes = {
            "none": "does not resize images, so it gives no size for these",
            "other": "resizes or crops images in a way that fnrobust cannot reproduce",
        }
        if self.crop_mode in causes:
            raise InputError(
                f"The model's image processor {causes[self.crop_mode]}. Choose a size with --size "
                "(in training, --set data.size), to which the shorter side is resized before the "
                "centre is cropped. Images that you have brought to that size stay as they are."
            )


def crop_ratio(crop: int, resized: int) -> float:
    """The ratio for which ⌊crop/ratio⌋ is `resized`: a hair less than their quotient."""
    return 1.0 if crop == resized else crop / resized - 1e-9


def model_names() -> list[str]:
    """Every name that `create_model` knows, without the tags of pretrained weights."""
    import torchvision

    from_torchvision = torchvision.models.list_models(torchvision.models)
    return [SMALL_CNN, *_timm().list_models(), *(TORCHVISION + n for n in from_torchvision)]


def timm_defaults(name: str) -> ModelDefaults:
    config = _timm_config(name)[1]
    channels, height, width = config.input_size
    plain = set(config.mean) == {0} and set(config.std) == {1}
    mean, std = (None, None) if plain else (tuple(config.mean), tuple(config.std))
    # Every paper on CIFAR trains these networks, each with a normalisation of its own choice.
    is_generic = plain and not config.has_weights and (height, width) == (32, 32)
    return ModelDefaults(
        config.num_classes,
        channels,
        (height, width),
        config.crop_pct,
        config.interpolation,
        mean,
        std,
        crop_mode=config.crop_mode if config.crop_mode in ("squash", "border") else "center",
        knows_normalization=not is_generic,
    )


def timm_repository(name: str) -> str | None:
    """Where on the Hugging Face Hub a model's pretrained weights are."""
    return _timm_config(name)[1].hf_hub_id


def is_timm(name: str) -> bool:
    return _timm().is_model(_architecture(name))


def timm_model(spec: ModelSpec, *, pretrained: bool) -> nn.Module:
    timm = _timm()
    name, config = _timm_config(spec.name)
    if pretrained and not config.has_weights:
        raise InputError(f"{name} has no pretrained weights to download. Give a file of weights.")
    arguments: dict[str, Any] = {"num_classes": spec.classes, "in_chans": spec.channels}
    if config.fixed_input_size:
        arguments["img_size"] = spec.size[0] if spec.size[0] == spec.size[1] else spec.size
        if spec.variable_size:
            arguments["dynamic_img_size"] = True
    # These would make timm read files or the network, and options can come from a checkpoint.
    reserved = {"pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}
    if clash := spec.options.keys() & (reserved | arguments.keys()):
        raise InputError(f"{', '.join(sorted(clash))} cannot be set among a model's options.")
    if pretrained and not config.hf_hub_id and isinstance(config.url, str):
        fetch(config.url, check_hash=False)
    with fetching(f"the weights of {name}") if pretrained else nullcontext():
        network = timm.create_model(name, pretrained=pretrained, **arguments, **spec.options)
    if isinstance(network, (timm.models.ResNet, timm.models.EfficientNet)) and network.drop_rate:
        # These call F.dropout after pooling, and only a module can be given keys.
        network.global_pool = nn.Sequential(network.global_pool, nn.Dropout(network.drop_rate))
        network.drop_rate = 0.0
    return network


def torchvision_defaults(name: str) -> ModelDefaults:
    weights = _torchvision_weights(name)[1]
    steps = weights.transforms()
    crop, resize = steps.crop_size[0], steps.resize_size[0]
    classes, interpolation = len(weights.meta["categories"]), steps.interpolation.value
    ratio, mean, std = crop_ratio(crop, resize), tuple(steps.mean), tuple(steps.std)
    return ModelDefaults(classes, 3, (crop, crop), ratio, interpolation, mean, std)


def torchvision_model(spec: ModelSpec, *, pretrained: bool) -> nn.Module:
    from torchvision.models import get_model

    name, weights = _torchvision_weights(spec.name)
    arguments: dict[str, Any] = {"num_classes": spec.classes}
    if name in ("googlenet", "inception_v3"):  # As their weights need, and with one output.
        arguments.update(aux_logits=False, init_weights=True, transform_input=spec.channels == 3)
    if name.startswith("vit_"):
        if spec.variable_size:
            raise InputError("torchvision's ViTs take one size. Use timm's for a resolution ramp.")
        arguments["image_size"] = spec.size[0]
    if "weights" in spec.options:
        raise InputError(f"Name the weights as in {TORCHVISION}{name}.{weights.name}.")
    network = get_model(name, **{**arguments, **spec.options})
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if first.in_channels != spec.channels:
        grey = first.weight.detach().sum(1, keepdim=True) / spec.channels
        first.weight = nn.Parameter(grey.repeat(1, spec.channels, 1, 1))
        first.in_channels = spec.channels
    if pretrained:
        fetch(weights.url, check_hash=True)
        finetune_from(network, get_model(name, weights=weights).state_dict())
    return network


def _timm() -> Any:
    import timm

    from .. import architectures  # noqa: F401  Importing it registers them.

    return timm


def _architecture(given: str) -> str:
    """A name as timm has it, less its tag. A Wide ResNet of any shape is registered on the way."""
    timm, name = _timm(), given.removeprefix("timm/").partition(".")[0]
    name = name if timm.is_model(name) else name.lower().replace("-", "_")
    if not timm.is_model(name) and (wide := _WIDE.fullmatch(name)):
        from ..zoo import cifar as _cifar
        from ..zoo import deepmind as _deepmind

        (_deepmind if wide[1] else _cifar).register_wide(int(wide[2]), int(wide[3]))
    return name


def hub_hint(name: str) -> str:
    """What to add to the error for an unknown name, if it has the form of one on the Hub."""
    is_like = re.fullmatch(r"(?!timm/|runs/)\w[\w.-]*/[\w.-]+(@\S+)?", name)
    return f" For a model on the Hugging Face Hub, write hf:{name}." if is_like else ""


def _timm_config(given: str) -> tuple[str, Any]:
    timm, architecture = _timm(), _architecture(given)
    _, dot, tag = given.partition(".")
    if not timm.is_model(architecture):
        refuse_program(Path(os.path.expanduser(given)))  # noqa: PTH111
        if hint := hub_hint(given):
            raise InputError(f"Unknown model {given!r}.{hint}")
        if TORCHVISION + architecture in model_names():
            raise InputError(f"Unknown model {given!r}. Did you mean '{TORCHVISION}{given}'?")
        raise unknown("model", given, model_names())
    name = architecture + dot + tag
    try:
        return name, timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_models(f"{architecture}.*", include_tags=True)
        raise unknown("pretrained weights", name, tagged) from None


def _torchvision_weights(given: str) -> tuple[str, Any]:
    from torchvision import models

    name, _, tag = given.lower().removeprefix(TORCHVISION).partition(".")
    known = models.list_models(models)
    if name not in known:
        raise unknown("model", given, [TORCHVISION + name for name in known])
    choices = models.get_model_weights(name).__members__
    if (tag := tag.upper() or "DEFAULT") not in choices:
        raise unknown(f"weights of {name},", tag, choices)
    return name, choices[tag]
