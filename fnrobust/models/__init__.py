"""Models: modules as stateless functions, architectures, and their weights."""

from ._counts import ModelCounts, OtherChannels, count_model, count_outputs
from ._hidden import hidden_weights
from .checked import CheckedModel, check_model
from .create import create_model, model_defaults
from .normalize import Normalized, normalization
from .origins import ModelDefaults, model_names
from .spec import ModelSpec
from .stateless.functional import Model, functional, to_module
from .surgery import copy_module, freeze
from .surrogate import WithSurrogate
from .weights.loading import FinetuneReport, finetune_from, load_weights
from .weights.positions import resize_positions
from .weights.read import read_weights

__all__ = [
    "CheckedModel",
    "FinetuneReport",
    "Model",
    "ModelCounts",
    "ModelDefaults",
    "ModelSpec",
    "Normalized",
    "OtherChannels",
    "WithSurrogate",
    "check_model",
    "copy_module",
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
