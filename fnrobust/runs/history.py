"""A run's figures by epoch, and which epoch was best.

A row holds the figures of one epoch, as a line of metrics.jsonl does.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..speed.precision import AttackPrecision
from .experiment import ROBUST_CRITERIA, Row

STEPS = "steps"
"""Among the sums of metrics, the number of steps that they cover."""

PREFIXES = {"live": "val_", "ema": "ema_val_"}
"""How the names of the held-out figures begin, for each kind of weights."""


@dataclass
class History:
    """The part of a run's state that is not tensors.

    Attributes:
        initial: The validation before training, as epoch 0.
        sums: The metrics of the unfinished epoch, summed over its steps.
        clock: The unfinished epoch's seconds: of "training", and of that, "waiting" for data.
        logged: What `sums` was when steps were last logged, in the unfinished epoch.
        attack_precision: What `attack_precision="auto"` has chosen, if it has measured one.
    """

    step: int = 0
    rows: list[Row] = field(default_factory=list)
    initial: Row | None = None
    sums: dict[str, float] = field(default_factory=dict)
    clock: dict[str, float] = field(default_factory=lambda: {"training": 0.0, "waiting": 0.0})
    logged: dict[str, float] = field(default_factory=dict)
    attack_precision: AttackPrecision | None = None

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
