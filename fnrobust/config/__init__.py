"""The typed configuration of `fnrobust train`, its recipes, and the experiment that it builds."""

from ._build import build
from ._schema import Config
from ._sweep import sweep
from ._train import train
from .layers import load, recipe, recipes, to_toml

__all__ = ["Config", "build", "load", "recipe", "recipes", "sweep", "to_toml", "train"]
