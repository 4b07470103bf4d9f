"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from ..threats import Alternating, split_threats
from ._combine import worst_of
