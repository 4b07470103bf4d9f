"""The typed configuration of `fnrobust train`, its recipes, and the experiment that it builds."""

from ._build import build
from ._load import load, recipe, recipes, to_toml
from ._schema import Config
from ._sweep import sweep
from ._train import train

__all__ = ["Config", "build", "load", "recipe", "recipes", "sweep", "to_toml", "train"]
