"""The lines of `metrics.jsonl` and `steps.jsonl`."""

from collections.abc import Mapping
from datetime import UTC, datetime

from .._setup import Setup
from ..experiment import Row
from ..history import History, means

FORMAT_VERSION = 1

_MOSTLY_UNMOVED = 0.99
"""The training attack did nothing if it returned this share of the images unchanged."""


def epoch_row(setup: Setup, history: History, validated: Row, validation_seconds: float) -> Row:
    """The line of the epoch whose steps have just been taken."""
    loader, training_seconds = setup.experiment.loader, history.clock["training"]
    images = setup.steps_per_epoch * setup.batches_per_step * loader.batch_size
    earlier_seconds = history.rows[-1]["elapsed_seconds"] if history.rows else 0
    settings = setup.settings(history.step - 1, history.scores)
    row: Row = {
        "epoch": len(history.rows) + 1,
        "step": history.step,
        **_training_means(setup, history.sums, settings),
        "val_accuracy": None,
        "val_robust_accuracy": None,
        **validated,
        **settings,
        "images_per_second": images / training_seconds,
        "data_wait": history.clock["waiting"] / training_seconds,
        "validation_seconds": validation_seconds,
        "elapsed_seconds": earlier_seconds + training_seconds + validation_seconds,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "format_version": FORMAT_VERSION,
    }
    if setup.experiment.execution.attack_precision == "auto" and history.attack_precision:
        row["attack_precision"] = history.attack_precision
    if loader.skips:
        row["skipped_images"] = len(set().union(*setup.world.gather(loader.skipped)))
    return row


def steps_row(setup: Setup, history: History) -> Row:
    """The means over the steps since the last such line, or since the epoch began."""
    sums = {name: total - history.logged.get(name, 0.0) for name, total in history.sums.items()}
    settings = setup.settings(history.step - 1, history.scores)
    return {
        "epoch": len(history.rows) + 1,
        "step": history.step,
        **_training_means(setup, sums, settings),
        **settings,
        "format_version": FORMAT_VERSION,
    }


def _training_means(setup: Setup, sums: Mapping[str, float], settings: Mapping[str, float]) -> Row:
    """The means of the steps' metrics, with no robust accuracy if no attack did anything."""
    row, record = means(sums), setup.experiment.record
    robust = [name for name in row if "_robust_" in name and name.endswith("_accuracy")]
    if record is not None and record.options["attack.name"] == "none":
        left_out = [*robust, *(name for name in row if name.endswith("_unmoved"))]
        return {name: value for name, value in row.items() if name not in left_out}
    has_radius = settings.get("eps") != 0
    if has_radius and row.get("train_unmoved", 0) >= _MOSTLY_UNMOVED:
        row |= dict.fromkeys(["train_robust_accuracy", *robust])
    return row
