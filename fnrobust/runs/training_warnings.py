"""Failures that a run's figures show: an idle attack, a collapse, and overfitting."""

import math

from .experiment import Row
from .history import PREFIXES

UNATTACKED = 0.05
"""An attack gives no robust accuracy if it did nothing to more than this share of its survivors."""

_COLLAPSE = 0.99  # The share of predictions that go to one class.
_OVERFIT = 0.05  # How far below its best the robust accuracy may end.
_CATASTROPHIC_GAP = 0.3  # Between the robust accuracy in training and that on held-out data.


def diagnose(rows: list[Row], held_out: int) -> dict[str, str]:
    """Warnings about the last epoch, by kind. `held_out` is the number of validation images."""
    return _idle_attacks(rows[-1]) | _collapse(rows[-1]) | _overfitting(rows, held_out)


def _collapse(row: Row) -> dict[str, str]:
    share = row.get("val_commonest_share")
    if share is None or share < _COLLAPSE:
        return {}
    return {
        "collapse": f"The model has collapsed to a single class: it gives {share:.0%} of the "
        "held-out images one label. Lower the rate or the radius, or ramp the radius."
    }


def _overfitting(rows: list[Row], held_out: int) -> dict[str, str]:
    """Whether robust accuracy has fallen on held-out data while it rose in training."""

    def has_both(row: Row) -> bool:
        return None not in (row.get("train_robust_accuracy"), row.get("val_robust_accuracy"))

    if not has_both(rows[-1]):
        return {}
    peak = max(filter(has_both, rows), key=lambda row: row["val_robust_accuracy"])
    val_peak, train_peak = peak["val_robust_accuracy"], peak["train_robust_accuracy"]
    val_now, train_now = rows[-1]["val_robust_accuracy"], rows[-1]["train_robust_accuracy"]
    standard_error = math.sqrt(val_peak * (1 - val_peak) / held_out)
    if val_peak - val_now <= 2 * standard_error:
        return {}

    fall = (
        f"held-out robust accuracy fell from {val_peak:.1%} in epoch {peak['epoch']} "
        f"to {val_now:.1%}"
    )
    kept = "The best weights are kept in best.safetensors."
    has_halved = val_now < val_peak / 2
    if has_halved and train_now > val_now + _CATASTROPHIC_GAP and train_now >= train_peak:
        return {
            "catastrophic": f"Catastrophic overfitting: {fall}, while the model withstands its own "
            f"training attack on {train_now:.1%}. {kept} Use more attack steps or a smaller step."
        }
    if val_now < val_peak - _OVERFIT and train_now > train_peak:
        return {"overfitting": f"Robust overfitting: {fall} as training improved. {kept}"}
    return {}


def _idle_attacks(row: Row) -> dict[str, str]:
    warnings = {}
    withheld = "train_robust_accuracy" in row and row["train_robust_accuracy"] is None
    if withheld and "train_unmoved" in row:
        warnings["idle_attack"] = (
            "The training attack returned the images unchanged, so this is not adversarial "
            "training, and no robust accuracy is logged for it. Check its radius and its step."
        )
    share = max(row.get(f"{prefix}unattacked_share", 0) for prefix in PREFIXES.values())
    if share > UNATTACKED:
        warnings["idle_validation"] = (
            f"The validation's attack did nothing to {share:.0%} of the images that withstood it, "
            "as it got no gradient or tried no other point. So such epochs get no robust accuracy. "
            "Look for no_grad, detach or rounding in the model."
        )
    return warnings
