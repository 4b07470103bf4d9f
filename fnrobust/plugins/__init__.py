"""A user's own part, named as FILE.py:FACTORY or package.module:FACTORY, and when it may run."""

from ._trust import is_remembered, remember, untrusted
from .load import call_factory, file_of, is_factory, load_factory, pin

__all__ = [
    "call_factory",
    "file_of",
    "is_factory",
    "is_remembered",
    "load_factory",
    "pin",
    "remember",
    "untrusted",
]
