"""The names of all the architectures, and the error for a name that is none of them."""

import re
from typing import Any

from ...errors import InputError, unknown
from ..spec import SMALL_CNN

TORCHVISION = "torchvision/"


def model_names() -> list[str]:
    """Every name that `create_model` knows, without the tags of pretrained weights."""
    return [SMALL_CNN, *import_timm().list_models(), *torchvision_names()]


def torchvision_names() -> list[str]:
    """Those of torchvision's classifiers."""
    from torchvision import models

    return [TORCHVISION + name for name in models.list_models(models)]


def import_timm() -> Any:
    """timm, with our architectures registered. It takes seconds, so it waits until it is needed."""
    import timm

    from .. import architectures  # noqa: F401

    return timm


def unknown_model(name: str, architecture: str) -> InputError:
    """The error for a name that timm does not know. `architecture` is the name without its tag."""
    if hub_hint(name):
        return InputError(f"Unknown model {name!r}.{hub_hint(name)}")
    if TORCHVISION + architecture in torchvision_names():
        return InputError(f"Unknown model {name!r}. Did you mean '{TORCHVISION}{name}'?")
    return unknown("model", name, model_names())


def hub_hint(name: str) -> str:
    """What to add to the error for an unknown name, if it has the form of one on the Hub."""
    if re.fullmatch(r"(?!timm/|runs/)\w[\w.-]*/[\w.-]+(@\S+)?", name):
        return f" For a model on the Hugging Face Hub, write hf:{name}."
    return ""
