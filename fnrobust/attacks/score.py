"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from ..goals import Loss, predictions
from ..searches import ModelScore, without_nan

raw_reading = ModelScore.read_raw
