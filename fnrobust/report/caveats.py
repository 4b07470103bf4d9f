"""The warnings of an evaluation, each with a code that scripts can rely on.

The wording of a warning may change from one release to the next. Its code does not.
"""

from typing import Self

DISTRUSTING = (
    "gradient_masking",
    "nonfinite_gradients",
    "dynamic_defence",
    "unaveraged_attacks",
    "checklist_failed",
    "weak_suite",
    "idle_attack",
    "attack_out_of_bounds",
    "training_images",
    "chance_accuracy",
)
"""The codes with which the figure may be far too high, or is not of the model that was meant."""

DISTRUSTING_PROOFS = ("training_images", "chance_accuracy")
"""Those of them that bear on a count of proofs, which holds however weak the attacks were."""

INFORMING = (
    "possible_masking",
    "queries_only",
    "not_settled",
    "full_budget",
    "nonstandard_suite",
    "randomised_model",
    "nonfinite_logits",
    "few_training_images",
    "validation_images",
    "images_left_out",
    "resized_again",
    "nonstandard_corruptions",
    "nothing_proved",
    "uncoded",
)
"""The codes with which the figure stands. Reports from before there were codes have "uncoded"."""


class Caveat(str):
    """The text of a warning, with its `code`."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        if code not in (*DISTRUSTING, *INFORMING):
            raise ValueError(f"{code!r} is not the code of a warning.")
        caveat = super().__new__(cls, text)
        caveat.code = code
        return caveat

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))

    def prefixed(self, prefix: str) -> "Caveat":
        """The same warning, after some words that say where it holds."""
        return Caveat(self.code, prefix + self)
