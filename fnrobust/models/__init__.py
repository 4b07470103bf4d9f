"""Models: modules as stateless functions, architectures, and their weights."""

from ._counts import ModelCounts, count_model
from ._hidden import hidden_weights
from .create import count_outputs, create_model, model_defaults
from .door import Admitted, admit
from .normalize import Normalized, normalization
from .published.libraries import ModelDefaults, model_names
from .spec import ModelSpec
from .stateless.functional import Model, functional, to_module
from .surgery import freeze
from .weights.files import read_weights
from .weights.loading import FinetuneReport, finetune_from, load_weights, resize_positions

__all__ = [
    "Admitted",
    "FinetuneReport",
    "Model",
    "ModelCounts",
    "ModelDefaults",
    "ModelSpec",
    "Normalized",
    "admit",
    "count_model",
    "count_outputs",
    "create_model",
    "finetune_from",
    "freeze",
    "functional",
    "hidden_weights",
    "load_weights",
    "model_defaults",
    "model_names",
    "normalization",
    "read_weights",
    "resize_positions",
    "to_module",
]
