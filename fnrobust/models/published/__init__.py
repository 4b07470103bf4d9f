"""Former names, until their users have moved."""
