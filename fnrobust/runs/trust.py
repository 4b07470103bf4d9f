"""Former names, until their users have moved."""

from ..plugins import authorise  # noqa: F401
