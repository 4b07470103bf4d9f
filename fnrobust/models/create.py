"""From a `ModelSpec` to a module."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from .. import random
from ..errors import InputError, RunError
from ..plugins import is_factory
from ._factory import run_factory
from .door import count_logits
from .lora import add_lora
from .normalize import Normalized
from .published import libraries, transformers
from .published.hub import CONFIG, HUB, is_hub
from .published.libraries import TORCHVISION, ModelDefaults
from .spec import SMALL_CNN, ModelSpec
from .surgery import add_blurpool, set_batch_norm, split_batch_norm
from .zoo.small_cnn import SmallCNN


def create_model(
    spec: ModelSpec, *, pretrained: bool = False, seed: int | None = None
) -> nn.Module:
    """A module from [0, 1] images to logits.

    Args:
        pretrained: Download the named model's weights. With another number of classes, the
            classifier is new.
        seed: Decides the initial weights, and leaves torch's generator as it was. With none, they
            are drawn from that generator, as a module's usually are.
    """
    with nullcontext() if seed is None else random.forked(random.key(seed, "cpu")):
        network = _network(spec, pretrained)
    if spec.bn_momentum is not None:
        set_batch_norm(network, "momentum", spec.bn_momentum)
    if spec.bn_eps is not None:
        set_batch_norm(network, "eps", spec.bn_eps)
    if spec.blurpool:
        add_blurpool(network)
    if spec.bn_splits > 1:
        split_batch_norm(network, spec.bn_splits)
    if spec.lora:
        add_lora(network, spec.lora, spec.lora_on, seed)
    if spec.mean is None or spec.std is None:
        return network
    return Normalized(network, spec.mean, spec.std)


def model_defaults(name: str) -> ModelDefaults | None:
    """A named model's own preprocessing and normalisation. An unknown name is an error.

    `small-cnn` and factories have none: they take images as they come.
    """
    if is_factory(name) or _is_small_cnn(name):
        return None
    if is_hub(name := full_name(name)):
        return transformers.defaults(name)
    if name.lower().startswith(TORCHVISION):
        return libraries.torchvision_defaults(name)
    return libraries.timm_defaults(name)


def count_outputs(module: nn.Module, shape: tuple[int, ...]) -> int:
    """The number of logits for an image of shape C×H×W, or an error that says why there are none.

    This makes one pass in inference mode, on the module's device, and changes nothing.
    """
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    return count_logits(module, like.new_zeros((2, *shape)))


def full_name(name: str) -> str:
    """The name, with `hf:` in front if it is no other model's but that of such a model's folder."""
    is_folder = os.path.isfile(Path(os.path.expanduser(name), CONFIG))  # noqa: PTH111, PTH113
    return (
        HUB + name if is_folder and not (_is_small_cnn(name) or libraries.is_timm(name)) else name
    )


def _is_small_cnn(name: str) -> bool:
    return name.lower().replace("_", "-") == SMALL_CNN


def _network(spec: ModelSpec, pretrained: bool) -> nn.Module:
    if pretrained and (is_factory(spec.name) or _is_small_cnn(spec.name)):
        raise InputError(f"{spec.name} has no pretrained weights to download.")
    if is_factory(spec.name):
        return run_factory(spec.name, spec.sha256, spec.options)
    try:
        if _is_small_cnn(spec.name):
            return SmallCNN(spec.classes, spec.channels, spec.size, **spec.options)
        if is_hub(name := full_name(spec.name)):
            return transformers.build(replace(spec, name=name), pretrained=pretrained)
        if spec.name.lower().startswith(TORCHVISION):
            return libraries.torchvision_model(spec, pretrained=pretrained)
        return libraries.timm_model(spec, pretrained=pretrained)
    except InputError:
        raise
    except OSError as error:
        raise RunError(f"Could not fetch the weights of {spec.name}: {error}") from error
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        given = f" with {spec.options}" if spec.options else ""
        raise InputError(
            f"Cannot build {spec.name} for {spec.size[0]}×{spec.size[1]} images{given}: "
            f"{type(error).__name__}: {error}"
        ) from error
