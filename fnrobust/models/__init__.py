"""Models: modules as stateless functions, architectures, and their weights."""

from ._functional import Model, functional, to_module

__all__ = ["Model", "functional", "to_module"]
