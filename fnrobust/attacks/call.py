"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from ..searches import NOT_FINITE, checking_images
from ..threats import SLACK, outside_box
