"""What a run has measured so far, which epochs were best, and what that says of the run."""

import math
from dataclasses import dataclass, field

from ._experiment import Row

_COLLAPSE = 0.99  # The share of predictions that go to one class.
_OVERFIT = 0.05  # How far below its best the robust accuracy may end.


@dataclass
class History:
    """The part of a run's state that is not tensors.

    Attributes:
        initial: The validation before training, as epoch 0.
        sums: The metrics of the unfinished epoch, summed over its steps.
        clock: The unfinished epoch's seconds: of "training", and of that, "waiting" for data.
    """

    step: int = 0
    rows: list[Row] = field(default_factory=list)
    initial: Row | None = None
    sums: dict[str, float] = field(default_factory=dict)
    clock: dict[str, float] = field(default_factory=lambda: {"training": 0.0, "waiting": 0.0})

    def ranked(self) -> list[Row]:
        """The validated epochs, best first. Of equals, the later wins."""
        rows = [row for row in [self.initial or {}, *self.rows] if row.get("score") is not None]
        return sorted(rows, key=lambda row: (row["score"], row["epoch"]), reverse=True)

    def best(self) -> Row | None:
        return next(iter(self.ranked()), None)


def scored(row: Row, criterion: str) -> Row:
    """The better of the live and the averaged weights' figures, such that higher is better."""
    sign = -1 if criterion == "loss" else 1
    found = {"live": row.get(f"val_{criterion}"), "ema": row.get(f"ema_val_{criterion}")}
    scores = {k: sign * v for k, v in found.items() if v is not None and math.isfinite(v)}
    if not scores:
        return {"score": None, "best_weights": None}
    winner = max(scores, key=scores.__getitem__)
    return {"score": scores[winner], "best_weights": winner}


def diagnose(rows: list[Row], held_out: int) -> dict[str, str]:
    """Warnings about the last epoch, by kind, from figures on so many held-out examples."""
    last, warnings = rows[-1], {}
    if (last.get("val_commonest_share") or 0) >= _COLLAPSE:
        warnings["collapse"] = (
            f"The model has collapsed to a single class: it gives {last['val_commonest_share']:.0%}"
            " of the held-out images one label. Lower the rate or the radius, or ramp the radius."
        )
    validated = [row for row in rows if row.get("val_robust_accuracy") is not None]
    own, robust = last.get("train_robust_accuracy"), last.get("val_robust_accuracy")
    if own is None or robust is None:
        return warnings
    peak = max(validated, key=lambda row: row["val_robust_accuracy"])
    best = peak["val_robust_accuracy"]
    if best - robust <= 2 * math.sqrt(best * (1 - best) / held_out):  # Within sampling error.
        return warnings
    fall = f"held-out robust accuracy fell from {best:.1%} in epoch {peak['epoch']} to {robust:.1%}"
    kept = "The best weights are kept in best.safetensors."
    if robust < best / 2 and own > robust + 0.3 and own >= peak["train_robust_accuracy"]:
        warnings["catastrophic"] = (
            f"Catastrophic overfitting: {fall}, while the model withstands its own training "
            f"attack on {own:.1%}. {kept} Use more attack steps or a smaller step."
        )
    elif robust < best - _OVERFIT and own > peak["train_robust_accuracy"]:
        warnings["overfitting"] = f"Robust overfitting: {fall} as training improved. {kept}"
    return warnings


def summary(row: Row) -> str:
    """An epoch's main figures, for the console."""

    def accuracies(prefix: str) -> str:
        clean, robust = row[f"{prefix}_accuracy"], row.get(f"{prefix}_robust_accuracy")
        return f"{clean:.1%} clean" + ("" if robust is None else f", {robust:.1%} robust")

    parts = [f"loss {row['train_loss']:.4f}"] if "train_loss" in row else []
    if row.get("val_accuracy") is not None:
        parts.append(accuracies("val"))
    if row.get("ema_val_accuracy") is not None:
        parts.append(f"EMA {accuracies('ema_val')}")
    if "images_per_second" in row:
        parts.append(f"{row['images_per_second']:,.0f} images/s, {row['data_wait']:.0%} data wait")
    return " | ".join(parts)
