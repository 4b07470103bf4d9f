"""What every attack is made of: a score to maximise, readings of it, and a search's moves."""

from ._calls import NOT_FINITE, Attack, checked_call, checking_images, looks_like_labels, warn
from ._inference_mode import ordinary, with_ordinary_tensors
from ._score import RIGHT_CALL, ModelScore, Reading, Score, one_per_image, read, without_nan
from ._search import (
    Iteration,
    Move,
    Search,
    State,
    completed,
    improves,
    look,
    lowest_loss,
    map_moves,
    moves_in,
    moves_of,
    none_fooled,
    record,
    run,
)
from ._softening import can_soften

__all__ = [
    "NOT_FINITE",
    "RIGHT_CALL",
    "Attack",
    "Iteration",
    "ModelScore",
    "Move",
    "Reading",
    "Score",
    "Search",
    "State",
    "can_soften",
    "checked_call",
    "checking_images",
    "completed",
    "improves",
    "look",
    "looks_like_labels",
    "lowest_loss",
    "map_moves",
    "moves_in",
    "moves_of",
    "none_fooled",
    "one_per_image",
    "ordinary",
    "read",
    "record",
    "run",
    "warn",
    "with_ordinary_tensors",
    "without_nan",
]
