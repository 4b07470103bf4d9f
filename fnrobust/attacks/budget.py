"""The settings from which an evaluation builds a named attack's search."""

from typing import NamedTuple

from torch import Tensor

from ..goals import MISCLASSIFICATION, Goal


class Budget(NamedTuple):
    """What an evaluation tells the function that builds a named attack's search.

    Attributes:
        like: Images with the shape, type and device of those to be attacked.
        steps: The iterations to take.
        boundaries: How many of the goal's `margins` there are, as a rule one for each class.
        targeted: Whether each run has a target.
        restart: Whether this is a later run of a "boundary" attack, and so must start at random.
        large_radii: Whether to run at three and two times the radius first.
        goal: What counts as broken.
        stops: Whether a search for the nearest point ends once it is within the threat model.
        known: Some other images with the model's outputs, from which such a search may begin.
    """

    like: Tensor
    steps: int
    boundaries: int
    targeted: bool = False
    restart: bool = False
    large_radii: bool = False
    goal: Goal = MISCLASSIFICATION
    stops: bool = True
    known: tuple[Tensor, Tensor] | None = None
