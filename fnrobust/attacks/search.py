"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from .. import searches
from ..searches import State, improves
from .budget import Budget


def completed(search):
    search = searches.completed(search)
    return search._replace(iterations=searches.map_moves(lambda move: move, search))
