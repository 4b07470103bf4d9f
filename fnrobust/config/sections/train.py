"""The section [train]."""

from .base import Section, section


@section
class Train(Section):
    """The run as a whole."""

    epochs: int = 8
    """The length of the run. m-RWP makes two passes over the data in each epoch."""
    batch_size: int = 64
    """Examples in a step, over all devices."""
    seed: int = 0
    """Decides the initial weights, the order of the data and every random draw."""

    def stackable(self) -> tuple[str, ...]:
        return ("seed",)
