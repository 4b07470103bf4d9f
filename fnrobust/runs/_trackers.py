"""Copies of a run's metrics for other tools. A tracker that fails is dropped, with a warning."""

from __future__ import annotations

import csv
import io
import json
import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import require
from .._files import write_text

if TYPE_CHECKING:
    from ._experiment import Experiment, Row

log = logging.getLogger("fnrobust")


class Tracker(NamedTuple):
    """`log(rows)` gets every epoch so far, each time."""

    log: Callable[[list[Row]], None]
    close: Callable[[], None] = lambda: None


def _csv(experiment: Experiment, folder: Path, out: str) -> Tracker:
    def write(rows: list[Row]) -> None:
        numbers = [_numbers(row) for row in rows]
        names = list(dict.fromkeys(name for row in numbers for name in row))
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(as_text, names))
        writer.writerows([row.get(name, "") for name in names] for row in numbers)
        write_text(folder / "metrics.csv", text.getvalue())

    return Tracker(write)


def _tensorboard(experiment: Experiment, folder: Path, out: str) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # After a restart the whole history is written again, and replaces what was there.
    writer = SummaryWriter(str(folder / "tensorboard"), purge_step=0)
    written = 0

    def write(rows: list[Row]) -> None:
        nonlocal written
        for row in rows[written:]:
            for name, value in _numbers(row).items():
                writer.add_scalar(
                    name.replace("train_", "train/").replace("val_", "val/"), value, row["epoch"]
                )
        written = len(rows)
        writer.flush()

    return Tracker(write, writer.close)


def _wandb(experiment: Experiment, folder: Path, out: str) -> Tracker:
    import wandb

    link = folder / "wandb.json"
    known: dict[str, Any] = (
        json.loads(link.read_bytes()) if link.exists() else {"id": uuid.uuid4().hex, "epoch": 0}
    )
    run: Any = wandb.init(
        project=experiment.output.project,
        id=known["id"],
        name=out.rstrip("/").rpartition("/")[2],
        notes=experiment.output.notes or None,
        config={**experiment.info, "out": out},
        resume="allow",
        reinit="create_new",
        settings=wandb.Settings(silent=True, console="off"),
    )

    def write(rows: list[Row]) -> None:
        for row in rows[known["epoch"] :]:
            run.log(_numbers(row), step=row["epoch"], commit=True)
        known.update(epoch=len(rows), url=run.url)
        write_text(link, json.dumps(known))

    return Tracker(write, run.finish)


TRACKERS = {"csv": _csv, "tensorboard": _tensorboard, "wandb": _wandb}


class Trackers:
    """An experiment's trackers. Each starts when it is first given rows."""

    def __init__(self, experiment: Experiment, folder: Path, out: str) -> None:
        self._waiting = list(dict.fromkeys(name.lower() for name in experiment.output.trackers))
        self._arguments = experiment, folder, out
        self._open: dict[str, Tracker] = {}
        for name in self._waiting:
            require(name, name)

    def log(self, rows: list[Row]) -> None:
        for name in [*self._waiting, *self._open] if rows else []:
            try:
                if name in self._waiting:
                    self._waiting.remove(name)
                    self._open[name] = TRACKERS[name](*self._arguments)
                self._open[name].log(rows)
            except Exception as error:
                self._open.pop(name, None)
                log.warning("The %s tracker failed, and is now off: %s", name, error)

    def close(self) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.close()
            except Exception as error:
                log.warning("The %s tracker failed to close: %s", name, error)


def as_text(cell: str) -> str:
    """A CSV cell that a spreadsheet will not take for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, (int, float))}
