"""The architectures that this library defines."""
