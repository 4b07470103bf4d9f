"""Former names, until their users have moved."""

from ._factories import absolute  # noqa: F401
