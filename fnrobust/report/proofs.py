"""What a report holds of proofs: how they were sought, and each image's verdict."""

from typing import Literal

from .record import Record

Verdict = Literal["proved", "broken", "undecided", "misclassified"]

PROVERS = {
    "intervals": "intervals",
    "crown": "CROWN",
    "slopes": "tuned slopes",
    "branching": "branching",
    "smoothing": "votes",
}
"""What can prove an image, as the JSON names it and in words."""

_TITLES = {"ibp": "Intervals", "crown": "CROWN", "auto": "Bounds and branching"}


class ProofMethod(Record):
    """How proofs were sought.

    Attributes:
        method: "auto", "ibp", "crown" or "smoothing".
        timeout: The seconds that each image had.
        sigma: The deviation of the noise of smoothing.
        alpha: The most that the chance can be that smoothing proves an image wrongly.
        votes: All the noisy images that smoothing sent through the model.
    """

    method: str
    timeout: float | None = None
    sigma: float | None = None
    alpha: float | None = None
    votes: int | None = None

    @property
    def is_smoothing(self) -> bool:
        """Whether the proofs, and the clean accuracy too, are of the smoothed classifier."""
        return self.sigma is not None

    @property
    def title(self) -> str:
        """Methods with the same title can be compared."""
        title = _TITLES.get(self.method, self.method)
        if self.is_smoothing:
            title = f"Randomised smoothing, σ = {self.sigma:g}"
        return title if self.timeout is None else f"{title}, {self.timeout:g} s an image"
