"""Former names, until their users have moved."""

from ..opening import imagenet_outputs  # noqa: F401
