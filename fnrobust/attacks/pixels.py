"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from ..threats import Pixels
