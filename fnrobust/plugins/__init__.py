"""A user's own part, named as FILE.py:FACTORY or package.module:FACTORY, and when it may run."""

from ._factories import absolute, call_factory, file_of, is_factory, load_factory, pin
from ._trust import (
    authorise,
    authorise_file,
    find_trusted_file,
    is_remembered,
    remember,
    remember_file,
)

__all__ = [
    "absolute",
    "authorise",
    "authorise_file",
    "call_factory",
    "file_of",
    "find_trusted_file",
    "is_factory",
    "is_remembered",
    "load_factory",
    "pin",
    "remember",
    "remember_file",
]
