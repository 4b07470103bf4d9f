"""Former names, until their users have moved."""

from .checked import NO_INPUT_GRADIENT as CUT  # noqa: F401
from .checked import input_gradient  # noqa: F401
