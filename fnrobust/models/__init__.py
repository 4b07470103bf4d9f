"""Models: modules as stateless functions, architectures, and their weights."""

from ._counts import ModelCounts, count_model
from ._create import count_outputs, create_model, model_defaults
from ._door import Admitted, admit
from ._functional import Model, functional, to_module
from ._hidden import hidden_weights
from ._libraries import ModelDefaults, model_names
from ._loading import FinetuneReport, finetune_from, load_weights, resize_positions
from ._normalize import Normalized, normalization
from ._spec import ModelSpec
from ._surgery import freeze
from ._weight_files import read_weights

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
