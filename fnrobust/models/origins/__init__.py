"""Where a network comes from: this library, timm, torchvision, transformers or the user's code.

`parse_origin` is the only place that reads the form of a model's name. A new kind of model is a
subclass of `Origin`, and a case there.
"""

from ._base import ModelDefaults, Origin
from ._hugging_face import HuggingFace
from ._names import hub_hint, model_names
from ._parse import EXPORT_DESCRIPTION, EXPORT_PROGRAM, parse_origin, program_at
from ._python import Factory, PythonModel, SmallCnn
from ._shipped import Shipped
from ._timm import Timm
from ._torchvision import Torchvision
from ._transformers import RESIZE, Network, save_pretrained, version_advice

__all__ = [
    "EXPORT_DESCRIPTION",
    "EXPORT_PROGRAM",
    "RESIZE",
    "Factory",
    "HuggingFace",
    "ModelDefaults",
    "Network",
    "Origin",
    "PythonModel",
    "Shipped",
    "SmallCnn",
    "Timm",
    "Torchvision",
    "hub_hint",
    "model_names",
    "parse_origin",
    "program_at",
    "save_pretrained",
    "version_advice",
]
