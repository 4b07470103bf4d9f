"""Copies of a run's metrics for other tools.

A tracker that cannot start is refused before the run. One that fails later is dropped, with a
warning, since the run's own files are whole without it.
"""

import json
import logging
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, require
from ..files import write_text
from ..report.table import Table, as_csv

log = logging.getLogger("fnrobust")


Row = Mapping[str, Any]


class TrackedRun(NamedTuple):
    """What a tracker is told of its run.

    Attributes:
        by_step: Figures are logged within epochs too.
    """

    folder: Path
    out: str
    project: str
    notes: str
    config: Mapping[str, Any]
    by_step: bool


class Tracker(NamedTuple):
    """`log(rows)` gets every epoch so far, each time. `log_steps(row)` gets each line once."""

    log: Callable[[Sequence[Row]], None]
    log_steps: Callable[[Row], None] = lambda row: None
    close: Callable[[], None] = lambda: None


def _csv(tracked: TrackedRun) -> Tracker:
    def write(rows: Sequence[Row]) -> None:
        numbers = [_numbers(row) for row in rows]
        names = list(dict.fromkeys(name for row in numbers for name in row))
        cells: list[list[Any]] = [[row.get(name, "") for name in names] for row in numbers]
        write_text(tracked.folder / "metrics.csv", as_csv(Table(names, cells)))

    return Tracker(write)


def _tensorboard(tracked: TrackedRun) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # After a restart the whole history is written again, and replaces what was there.
    writer = SummaryWriter(str(tracked.folder / "tensorboard"), purge_step=0)
    written = 0

    def write(rows: Sequence[Row]) -> None:
        nonlocal written
        for row in rows[written:]:
            for name, value in _numbers(row).items():
                tag = name.replace("train_", "train/").replace("val_", "val/")
                writer.add_scalar(tag, value, row["epoch"])
        written = len(rows)
        writer.flush()

    def write_steps(row: Row) -> None:
        for name, value in _numbers(row).items():
            writer.add_scalar(f"steps/{name.removeprefix('train_')}", value, row["step"])

    return Tracker(write, write_steps, writer.close)


def _wandb(tracked: TrackedRun) -> Tracker:
    import wandb

    link = tracked.folder / "wandb.json"
    known: dict[str, Any] = {"id": uuid.uuid4().hex, "epoch": 0}  # What the service already has.
    if link.exists():
        known = json.loads(link.read_bytes())
    # Its steps may only rise, so a run that has counted in steps never goes back to epochs.
    by_step = tracked.by_step or "step" in known
    run: Any = wandb.init(
        project=tracked.project,
        id=known["id"],
        name=tracked.out.rstrip("/").rpartition("/")[2],
        notes=tracked.notes or None,
        config={**tracked.config, "out": tracked.out},
        allow_val_change=True,
        resume="allow",
        reinit="create_new",
        settings=wandb.Settings(silent=True, console="off"),
    )

    def write(rows: Sequence[Row]) -> None:
        for row in rows[known["epoch"] :]:
            run.log(_numbers(row), step=row["step" if by_step else "epoch"], commit=True)
            if by_step:
                known["step"] = row["step"]
        known.update(epoch=len(rows), url=run.url)
        write_text(link, json.dumps(known))

    def write_steps(row: Row) -> None:
        if row["step"] > known.get("step", 0):
            run.log({f"steps/{k}": v for k, v in _numbers(row).items()}, step=row["step"])
            known["step"] = row["step"]

    return Tracker(write, write_steps, run.finish)


TRACKERS = {"csv": _csv, "tensorboard": _tensorboard, "wandb": _wandb}


def check_trackers(names: Sequence[str], project: str) -> None:
    """Refuse the trackers that would fail, or wait at a prompt, once training has begun."""
    wanted = {name.lower() for name in names}
    if "tensorboard" in wanted:
        require("torch.utils.tensorboard", "tensorboard")
    if "wandb" in wanted:
        _check_wandb(require("wandb", "wandb"), project)


def _check_wandb(wandb: Any, project: str) -> None:
    try:
        wandb.Settings(project=project)
    except Exception as error:
        raise InputError(f"Weights & Biases refuses the output.project: {error}") from error
    remedy = (
        "Run `wandb login`, or set WANDB_API_KEY. To keep its log on this machine, set "
        "WANDB_MODE=offline."
    )
    try:
        mode = os.environ.get("WANDB_MODE") or wandb.setup().settings.mode
        if mode in ("offline", "dryrun", "disabled") or wandb.run is not None:
            return
        has_key = wandb.login(prompt=False, verify=True)
    except Exception as error:
        raise InputError(f"Cannot log in to Weights & Biases: {error}. {remedy}") from error
    if not has_key:
        raise InputError(f"output.trackers has wandb, but there is no API key for it. {remedy}")


class Trackers:
    """A run's trackers. Each starts when it is first given figures.

    Args:
        earlier_steps: The lines from within epochs that a resumed run has logged already.
    """

    def __init__(
        self, names: Sequence[str], tracked: TrackedRun, earlier_steps: Sequence[Row]
    ) -> None:
        self._unstarted = list(dict.fromkeys(name.lower() for name in names))
        self._tracked, self._earlier_steps = tracked, earlier_steps
        self._open: dict[str, Tracker] = {}

    def log(self, rows: Sequence[Row]) -> None:
        if rows:
            self._each(lambda tracker: tracker.log(rows))

    def log_steps(self, row: Row) -> None:
        self._each(lambda tracker: tracker.log_steps(row))

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name in [*self._unstarted, *self._open]:
            try:
                if name in self._unstarted:
                    self._unstarted.remove(name)
                    self._open[name] = TRACKERS[name](self._tracked)
                    for row in self._earlier_steps:
                        self._open[name].log_steps(row)
                action(self._open[name])
            except Exception as error:
                self._open.pop(name, None)
                log.warning("The %s tracker failed, and is now off: %s", name, error)

    def close(self) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.close()
            except Exception as error:
                log.warning("The %s tracker failed to close: %s", name, error)


def _numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, (int, float))}
