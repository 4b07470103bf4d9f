"""The one way to open a model, whether to train, evaluate, compare, export or describe it.

`find_model` takes whatever a user can name or pass, and gives a `ModelSource`. It reads files, but
builds nothing and runs no code, so a caller can first look at what a checkpoint recorded.
`open_model` then gives an `OpenedModel`: the module, its preprocessing, its classes and its origin.
"""

from ._find import Location, Subject, find_model, is_model_path, name_of
from ._finetune import FineTuning
from ._imagenet import imagenet_outputs
from ._open import open_model
from ._types import ModelSource, OpenedModel

__all__ = [
    "FineTuning",
    "Location",
    "ModelSource",
    "OpenedModel",
    "Subject",
    "find_model",
    "imagenet_outputs",
    "is_model_path",
    "name_of",
    "open_model",
]
