"""The typed configuration of `fnrobust train`, its recipes, and the experiment that it builds."""

from ._build import build
from ._load import load, recipes, to_toml
from ._schema import Config

__all__ = ["Config", "build", "load", "recipes", "to_toml"]
