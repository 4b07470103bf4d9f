"""What a run has measured so far, which epochs were best, and what that says of the run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..words import counted
from .experiment import ROBUST_CRITERIA, Row

STEPS = "steps"
"""Among the sums of metrics, the number of steps that they cover."""

PREFIXES = {"live": "val_", "ema": "ema_val_"}
"""Of each kind of weights' figures in a row."""

UNATTACKED = 0.05
"""With more than this share of its survivors unattacked, an attack gives no robust accuracy."""

_COLLAPSE = 0.99  # The share of predictions that go to one class.
_OVERFIT = 0.05  # How far below its best the robust accuracy may end.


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
        rows = [row for row in [self.initial or {}, *self.rows] if row.get("score") is not None]
        return sorted(rows, key=lambda row: (row["score"], row["epoch"]), reverse=True)

    def best(self) -> Row | None:
        """The row of the epoch in the best checkpoint. A closing attack overrules the scores."""
        rows = {row["epoch"]: row for row in [self.initial, *self.rows] if row}
        best = None
        for row in rows.values():
            if closing := row.get("closing"):
                best = {**rows[closing["epoch"]], "best_weights": closing["weights"]}
            elif _outscores(row, best):
                best = row
        return best

    def closing(self) -> Row | None:
        """What the closing attack found, if the run has ended with one."""
        return self.rows[-1].get("closing") if self.rows else None


def _outscores(row: Row, earlier: Row | None) -> bool:
    if row.get("score") is None:
        return False
    return earlier is None or earlier["score"] is None or row["score"] >= earlier["score"]


def means(sums: Mapping[str, float]) -> Row:
    count = max(sums[STEPS], 1)
    return {f"train_{name}": total / count for name, total in sums.items() if name != STEPS}


def score_of(row: Row, criterion: str, prefix: str = "") -> float | None:
    """The figure that selects, such that higher is better, or None if it was not measured."""
    names = criterion.split("+") if criterion in ROBUST_CRITERIA else [criterion]
    figures = [row.get(prefix + name) for name in names]
    known = [figure for figure in figures if figure is not None and math.isfinite(figure)]
    if len(known) < len(figures):
        return None
    return -sum(known) if criterion == "loss" else sum(known)


def scored(row: Row, criterion: str) -> Row:
    """The better of the live and the averaged weights' scores."""
    found = {weights: score_of(row, criterion, prefix) for weights, prefix in PREFIXES.items()}
    scores = {weights: score for weights, score in found.items() if score is not None}
    if not scores:
        return {"score": None, "best_weights": None}
    winner = max(scores, key=scores.__getitem__)
    return {"score": scores[winner], "best_weights": winner}


def diagnose(rows: list[Row], held_out: int) -> dict[str, str]:
    """Warnings about the last epoch, by kind, from figures on so many held-out examples."""
    last = rows[-1]
    warnings = _idle_attacks(last)
    if (last.get("val_commonest_share") or 0) >= _COLLAPSE:
        warnings["collapse"] = (
            f"The model has collapsed to a single class: it gives {last['val_commonest_share']:.0%}"
            " of the held-out images one label. Lower the rate or the radius, or ramp the radius."
        )
    both = ("train_robust_accuracy", "val_robust_accuracy")
    validated = [row for row in rows if all(row.get(name) is not None for name in both)]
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


def _idle_attacks(row: Row) -> dict[str, str]:
    warnings = {}
    if "train_unmoved" in row and row.get("train_robust_accuracy", 0) is None:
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
        return f"{clean:.1%} clean" + ("" if robust is None else f", {robust:.1%} robust")

    parts = [f"loss {row['train_loss']:.4f}"] if "train_loss" in row else []
    if "images_per_second" not in row and row.get("train_robust_accuracy") is not None:
        parts.append(f"{row['train_robust_accuracy']:.1%} under the training attack")
    if row.get("val_accuracy") is not None:
        parts.append(accuracies("val"))
    if row.get("ema_val_accuracy") is not None:
        parts.append(f"EMA {accuracies('ema_val')}")
    if "images_per_second" in row:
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
