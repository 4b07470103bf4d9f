"""An epoch's figures as one line of text."""

from ..words import counted
from .experiment import Row
from .history import PREFIXES

_WORDS = {"accuracy": "clean", "robust_accuracy": "robust", "proved_accuracy": "proved"}
_SMOOTHED_WORDS = {"accuracy": "clean when smoothed", "proved_accuracy": "likely provable"}


def summary(row: Row) -> str:
    """An epoch's main figures, for the console."""

    def accuracies(prefix: str) -> str:
        words = _SMOOTHED_WORDS if "val_sigma" in row else _WORDS
        shares = {word: row.get(f"{prefix}_{name}") for name, word in words.items()}
        return ", ".join(f"{v:.1%} {word}" for word, v in shares.items() if v is not None)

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
    clean, interval = closing["accuracy"], f"(95% interval {low:.1f} to {high:.1f})"
    if closing["suite"] == "smoothing":
        return (
            f"{chosen} Smoothed with sigma {best['val_sigma']:g}, on {images}: {clean:.1%} clean, "
            f"{closing['proved_accuracy']:.1%} proved {interval}"
        )
    line = (
        f"{chosen} Under the {closing['suite']} suite on {images}: {clean:.1%} clean, "
        f"{closing['robust_accuracy']:.1%} robust {interval}"
    )
    proved = best.get(f"{PREFIXES[best['best_weights']]}proved_accuracy")
    if proved is None:
        return line
    return f"{line}. Of all the held-out images, {proved:.1%} are proved"
