"""`fail_under`: checked before the work, recorded in the report, and enforced last of all."""

from ..errors import GateError, InputError
from ..report.caveats import DISTRUSTING, DISTRUSTING_PROOFS
from ..report.judgements import Gate
from ..report.report import Report
from ..report.results import Results
from .cases.choices import MeasurementChoice


def check_fail_under(fail_under: float | None, wanted: MeasurementChoice) -> None:
    if fail_under is None:
        return
    is_number = isinstance(fail_under, int | float) and not isinstance(fail_under, bool)
    if not is_number or not 0 <= fail_under <= 1:
        raise InputError(
            f"--fail-under takes a fraction from 0 to 1, such as 0.4 for 40%, not {fail_under!r}."
        )
    if wanted.transfer_from is not None and not wanted.checklist:
        raise InputError(
            "A transferred attack never sees the model, so its figure alone cannot pass "
            "--fail-under. Give the other model as --surrogate, or add --checklist."
        )


def with_gate(results: Results, fail_under: float) -> Results:
    """The results with a gate on the proved accuracy, or else the robust or the plain one."""
    distrusting: tuple[str, ...] = DISTRUSTING
    if results.proved_accuracy is not None:
        figure, accuracy = "proved accuracy", results.proved_accuracy
        distrusting = DISTRUSTING_PROOFS
    elif results.is_attacked and results.robust_accuracy is not None:
        figure, accuracy = "robust accuracy", results.robust_accuracy
    else:
        figure, accuracy = "accuracy with no attack", results.clean_accuracy
    codes = [code for code in dict.fromkeys(results.warning_codes) if code in distrusting]
    gate = Gate(figure=figure, accuracy=accuracy, fail_under=fail_under, distrusted_for=codes)
    return results.model_copy(update={"gate": gate})


def enforce_gate(report: Report) -> None:
    gate = report.results.gate
    if gate is not None and not gate.passed:
        raise GateError(f"The gate failed: {gate.reason}.", report)
