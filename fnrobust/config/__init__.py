"""The typed configuration of `fnrobust train`, its recipes, and the experiment that it builds."""

from .building.experiment import build
from .commands.sweep import sweep
from .commands.train import train
from .loading.files import load, to_toml
from .loading.recipes import recipe, recipes
from .sections.schema import Config

__all__ = ["Config", "build", "load", "recipe", "recipes", "sweep", "to_toml", "train"]
