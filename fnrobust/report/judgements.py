"""The parts of a report that pass or fail: the checks of the checklist, and the gate."""

from pydantic import computed_field

from .record import Record


class Check(Record):
    """One check of the checklist.

    Attributes:
        name: A stable word for it.
        claim: What holds if it passes.
        passed: None if it could not be run.
        finding: Its figures in words, or why it was not run.
        counts: Those figures, which count images.
        threat: In a union, the name of the threat model under which it ran.
    """

    name: str
    claim: str
    passed: bool | None
    finding: str
    counts: dict[str, int]
    threat: str | None = None


class Gate(Record):
    """Whether an accuracy reaches the least that was asked for, and can be trusted.

    Attributes:
        figure: What the accuracy is called, such as "robust accuracy".
        distrusted_for: The codes of the warnings with which no accuracy passes.
    """

    figure: str
    accuracy: float
    fail_under: float
    distrusted_for: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.accuracy >= self.fail_under and not self.distrusted_for

    @property
    def reason(self) -> str:
        """Such as "the robust accuracy of 31.00% is below 40%"."""
        relation = "reaches" if self.accuracy >= self.fail_under else "is below"
        text = f"the {self.figure} of {self.accuracy:.2%} {relation} {100 * self.fail_under:g}%"
        if self.distrusted_for:
            return f"{text}; it cannot be trusted ({', '.join(self.distrusted_for)})"
        return text
