"""A run's figures by epoch: which epoch was best, what went wrong, and how to say so.

A row holds the figures of one epoch, as a line of metrics.jsonl does.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..words import counted
from .experiment import ROBUST_CRITERIA, Row

STEPS = "steps"
"""Among the sums of metrics, the number of steps that they cover."""

PREFIXES = {"live": "val_", "ema": "ema_val_"}
"""How the names of the held-out figures begin, for each kind of weights."""

UNATTACKED = 0.05
"""An attack gives no robust accuracy if it did nothing to more than this share of its survivors."""

_COLLAPSE = 0.99  # The share of predictions that go to one class.
_OVERFIT = 0.05  # How far below its best the robust accuracy may end.
_CATASTROPHIC_GAP = 0.3  # Between the robust accuracy in training and that on held-out data.


@dataclass
class History:
    """The part of a run's state that is not tensors.

    Attributes:
        initial: The validation before training, as epoch 0.
        sums: The metrics of the unfinished epoch, summed over its steps.
        clock: The unfinished epoch's seconds: of "training", and of that, "waiting" for data.
        logged: What `sums` was when steps were last logged, in the unfinished epoch.
    """

    step: int = 0
    rows: list[Row] = field(default_factory=list)
    initial: Row | None = None
    sums: dict[str, float] = field(default_factory=dict)
    clock: dict[str, float] = field(default_factory=lambda: {"training": 0.0, "waiting": 0.0})
    logged: dict[str, float] = field(default_factory=dict)

    @property
    def scores(self) -> list[float | None]:
        return [row["score"] for row in self.rows]

    def ranked(self) -> list[Row]:
        """The validated epochs, best first. Of equals, the later wins."""
        validated = [row for row in self._by_epoch().values() if row.get("score") is not None]
        return sorted(validated, key=lambda row: (row["score"], row["epoch"]), reverse=True)

    def best(self) -> Row | None:
        """The row of the epoch in the best checkpoint. A closing attack overrules the scores."""
        by_epoch = self._by_epoch()
        best = None
        for row in by_epoch.values():
            closing = row.get("closing")
            if closing:
                best = {**by_epoch[closing["epoch"]], "best_weights": closing["weights"]}
            elif _outscores(row, best):
                best = row
        return best

    def _by_epoch(self) -> dict[int, Row]:
        return {row["epoch"]: row for row in [self.initial, *self.rows] if row}

    def closing(self) -> Row | None:
        """What the closing attack found, if the run has ended with one."""
        return self.rows[-1].get("closing") if self.rows else None


def _outscores(row: Row, earlier: Row | None) -> bool:
    if row.get("score") is None:
        return False
    return earlier is None or earlier["score"] is None or row["score"] >= earlier["score"]


def means(sums: Mapping[str, float]) -> Row:
    """The training figures of a row, from the sums of the steps' metrics."""
    steps = max(sums[STEPS], 1)
    return {f"train_{name}": total / steps for name, total in sums.items() if name != STEPS}


def score_of(row: Row, criterion: str, prefix: str = "") -> float | None:
    """The figure that ranks epochs, such that higher is better, or None if it was not measured."""
    names = criterion.split("+") if criterion in ROBUST_CRITERIA else [criterion]
    total = 0.0
    for name in names:
        figure = row.get(prefix + name)
        if figure is None or not math.isfinite(figure):
            return None
        total += figure
    return -total if criterion == "loss" else total


def scored(row: Row, criterion: str) -> Row:
    """The better of the live and the averaged weights' scores. Of equals, the live ones win."""
    best: Row = {"score": None, "best_weights": None}
    for weights, prefix in PREFIXES.items():
        score = score_of(row, criterion, prefix)
        if score is not None and (best["score"] is None or score > best["score"]):
            best = {"score": score, "best_weights": weights}
    return best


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


def summary(row: Row) -> str:
    """An epoch's main figures, for the console."""

    def accuracies(prefix: str) -> str:
        clean, robust = row[f"{prefix}_accuracy"], row.get(f"{prefix}_robust_accuracy")
        if robust is None:
            return f"{clean:.1%} clean"
        return f"{clean:.1%} clean, {robust:.1%} robust"

    parts = [f"loss {row['train_loss']:.4f}"] if "train_loss" in row else []
    is_whole_epoch = "images_per_second" in row
    if not is_whole_epoch and row.get("train_robust_accuracy") is not None:
        parts.append(f"{row['train_robust_accuracy']:.1%} under the training attack")
    if row.get("val_accuracy") is not None:
        parts.append(accuracies("val"))
    if row.get("ema_val_accuracy") is not None:
        parts.append(f"EMA {accuracies('ema_val')}")
    if is_whole_epoch:
        parts.append(f"{row['images_per_second']:,.0f} images/s, {row['data_wait']:.0%} data wait")
    return " | ".join(parts)


def verdict(best: Row, closing: Row | None) -> str:
    """A run's last line: which weights are the best, and their figures."""
    weights = "EMA" if best["best_weights"] == "ema" else "live"
    chosen = f"Best: epoch {best['epoch']}, {weights} weights."
    if closing is None:
        figures = summary({name: value for name, value in best.items() if "val_" in name})
        caveat = ", under its epoch's short attack" if "robust" in figures else ""
        return f"{chosen} {figures}{caveat}"
    low, high = (100 * end for end in closing["interval"])
    images = counted(closing["n"], "held-out image")
    clean, robust = closing["accuracy"], closing["robust_accuracy"]
    return (
        f"{chosen} Under the {closing['suite']} suite on {images}: {clean:.1%} clean, "
        f"{robust:.1%} robust (95% interval {low:.1f} to {high:.1f})"
    )
