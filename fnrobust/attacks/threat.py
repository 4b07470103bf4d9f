"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from ..threats import UNIT
from ..threats import box_bounds as bounds
from ..threats import copy_with as altered
from ..threats import project_if_outside as settle
